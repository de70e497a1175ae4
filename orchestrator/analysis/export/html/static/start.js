// Brings the page to life.

function mountTheme(button) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const { style } = document.documentElement;
  const isDark = () => (style.colorScheme ? style.colorScheme === "dark" : system.matches);

  function update() {
    button.textContent = isDark() ? "Light theme" : "Dark theme";
    redrawPlots();
  }

  // A sandboxed page, as some CI servers show one, may not use storage.
  function withStorage(use) {
    try {
      return use(localStorage);
    } catch {
      return null;
    }
  }

  style.colorScheme = withStorage((storage) => storage.getItem("orchestrator-theme")) ?? "";
  button.addEventListener("click", () => {
    style.colorScheme = isDark() ? "light" : "dark";
    withStorage((storage) => storage.setItem("orchestrator-theme", style.colorScheme));
    update();
  });
  system.addEventListener("change", update);
  button.hidden = false;
  update();
}

// The URL holds the filter, so a jump to another section leaves it as it is.
function jump(event) {
  event.preventDefault();
  goTo(document.querySelector(event.currentTarget.hash));
}

mountTheme(document.querySelector(".theme"));
document.querySelectorAll(".table.plain").forEach(mountPlainTable);
const casesRoot = document.querySelector(".table.cases");
const caseTable = casesRoot && mountCases(casesRoot);
document.querySelectorAll("nav a").forEach((anchor) => anchor.addEventListener("click", jump));
addEventListener("click", (event) => event.target.matches?.(".command button") && copyCommand(event.target));
// BokehJS comes after this script, so that the tables need not wait for it.
addEventListener("DOMContentLoaded", () => {
  window.Bokeh?.logger.set_level("warn");
  document.querySelectorAll(".plots figure").forEach((figure) => mountPlot(figure, caseTable));
});
