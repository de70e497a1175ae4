"""`suite=backendbench`: the published dataset, from the Hugging Face Hub or its cache."""

from orchestrator.errors import UserError, describe

REPOSITORY = "GPUMODE/backendbench_tests"
FILE = "backend_bench_problems.parquet"
REVISION = "ca7b1361b162d1499cb22ea4ad589dae506ead5d"  # the one that BackendBench pins


def fetch() -> str:
    from huggingface_hub import hf_hub_download

    try:  # a revision that is a commit is served from the cache without a request
        return hf_hub_download(REPOSITORY, FILE, repo_type="dataset", revision=REVISION)
    except Exception as error:  # its HTTP client, and so the types of its errors, change between releases
        raise UserError(
            f"Cannot fetch {REPOSITORY}, and it is not in the cache ({describe(error)}). On a machine that is online, "
            f"download https://huggingface.co/datasets/{REPOSITORY}/resolve/{REVISION}/{FILE}, "
            f"and then use suite=file suite.path={FILE}."
        ) from None
