"""Spares the tests most of the 0.2 s that Hydra takes to compose a config, which hundreds of commands would each pay.

Nearly all of it goes on reading and merging the files of the chosen groups. That is done once for each choice, and
Hydra then lays a command's other overrides over a copy.
"""

import contextlib
import copy
import functools
import os

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException


def remember_groups(composition):
    compose = composition.compose
    of_groups = functools.cache(lambda name, choices: compose(name, list(choices)))

    def compose_quickly(name, overrides):
        # The tests of the command line are about composing, and `hydra.searchpath` brings in other files.
        if "tests/cli/" in os.environ.get("PYTEST_CURRENT_TEST", "") or any("hydra" in one for one in overrides):
            return compose(name, overrides)
        choices = tuple(one for one in overrides if composition.key_of(one) in composition.GROUPS)
        with contextlib.suppress(HydraException):  # An error is left for the whole of Hydra to word.
            settings = OverridesParser.create().parse_overrides([one for one in overrides if one not in choices])
            if not any(setting.is_sweep_override() for setting in settings):
                config = copy.deepcopy(of_groups(name, choices))
                ConfigLoaderImpl._apply_overrides_to_config(settings, config)
                return config
        return compose(name, overrides)

    composition.compose = compose_quickly
