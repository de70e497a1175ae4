"""`serve` in a process of its own, and sources to send to it."""

import re
from pathlib import Path

import requests

from harness import helpers

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return 2 * x

def get_inputs():
    return [torch.randn(64)]

def get_init_inputs():
    return []
"""
SOLUTION = """
import torch, triton, triton.language as tl

@triton.jit
def double(x, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))

class ModelNew(torch.nn.Module):
    def forward(self, x):
        double[(1,)](x, out := torch.empty_like(x), 64)
        return out
"""
COPY = PROBLEM.replace("class Model", "class ModelNew")
WRONG = COPY.replace("2 * x", "3 * x")


class Service:
    """It listens on a free port of loopback, and its lake and its token are in `folder`."""

    def __init__(self, folder, *argv, **options):
        self._folder, self._argv = folder, argv
        self.start(**options)

    def start(self, **options):
        self.process = helpers.start(self._folder, "serve", "--port=0", "--token-file=token", *self._argv, **options)
        found = re.match(r"Serving at (http://127\.0\.0\.1:\d+) ", self.process.stdout.readline())
        assert found, helpers.finish(self.process).stderr
        self.url, self.token = found[1], Path(self._folder, "token").read_text()

    def call(self, path, json=None, **options):
        """A POST if there is a body, and otherwise a GET."""
        method = "GET" if json is None and "data" not in options else "POST"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        with requests.Session() as session:
            session.trust_env = False  # A proxy must not get it.
            return session.request(method, self.url + path, json=json, **{"headers": headers, "timeout": 300} | options)

    def judge(self, solution, problem=PROBLEM):
        return self.call("/submissions?wait=300", {"problem": problem, "solution": solution}).json()["result"]
