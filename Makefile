PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint browser

run: $(VENV)/.installed
	$(BIN)/python -m orchestrator $(ARGS)

# Four at once keep two cores busy, since the tests of Ray often wait. They are handed out longest first, and singly
# but for the groups that share a costly fixture. Pytest would compile all of Hydra and Hypothesis anew for their
# plugins, which no test needs.
test: $(VENV)/.installed browser
	$(BIN)/python -m pytest --disable-plugin-autoload -p xdist -p timeout -n 4 --dist loadgroup --no-loadscope-reorder $(ARGS)

# The HTML pages are tested in Chromium, which pip cannot install. Only root, as in a container, gets it unasked.
browser:
	@command -v chromium >/dev/null || command -v chromium-browser >/dev/null \
	|| { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium >/dev/null; } \
	|| echo "Install Chromium to test the HTML pages in a browser. Until then, those tests skip."

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# Pip would compile on one core. Like pip, this skips the few files that are for another version of Python.
	@$(BIN)/python -m compileall -qq -j0 $(VENV)/lib >/dev/null 2>&1 || true
	touch $@
