import logging

import planted
import pytest
from hypothesis import settings

import driprec
from driprec.cli.app import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model():
    return driprec.fit(planted.get_log(), items=planted.get_platform().items)


@pytest.fixture(scope="session")
def paper_model():
    return driprec.fit(
        planted.get_log(), method="drip-paper", config={"drip-paper": {"epochs": 45, "learning_rate": 5e-3}}
    )


@pytest.fixture(scope="session")
def timed_model():
    return driprec.fit(planted.get_timed_platform().events)


@pytest.fixture
def drip(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty directory, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    yield run_command
    logging.getLogger("driprec").setLevel(logging.NOTSET)
