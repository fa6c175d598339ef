import planted
import pytest

import driprec
from driprec.errors import LimitError
from driprec.utils.memory import get_available_memory, require_memory

V2, V1 = "sys/fs/cgroup", "sys/fs/cgroup/memory"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"proc/self/cgroup": "0::/", f"{V2}/memory.max": "max", f"{V2}/memory.current": "100"}, 8192),
        ({"proc/self/cgroup": "0::/", f"{V2}/memory.max": "99999", f"{V2}/memory.current": "100"}, 8192),
        (
            {
                "proc/self/cgroup": "0::/pod/job",
                f"{V2}/pod/job/memory.max": "max",
                f"{V2}/pod/memory.max": "1000",
                f"{V2}/pod/memory.current": "700",
                f"{V2}/pod/memory.stat": "anon 500\ninactive_file 200",
            },
            500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/not/mounted",
                f"{V1}/memory.limit_in_bytes": "1000",
                f"{V1}/memory.usage_in_bytes": "400",
            },
            600,
        ),
    ],
)
def test_available_memory_is_the_minimum_of_host_and_cgroup_limits(tmp_path, files, expected):
    for name, text in (files | {"proc/meminfo": "MemTotal: 16 kB\nMemAvailable: 8 kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert get_available_memory(tmp_path) == expected


def test_require_memory_raises_only_above_the_available_memory():
    require_memory(1000, "This", "Do less.")
    with pytest.raises(LimitError, match=r"This needs about 1,000,000\.0 GB .* Do less\."):
        require_memory(10**15, "This", "Do less.")


def test_reading_fitting_and_ranking_check_available_memory(model, monkeypatch):
    log = planted.get_log()
    monkeypatch.setattr("driprec.utils.memory.get_available_memory", lambda: 10_000)
    with pytest.raises(LimitError, match=r"Holding the log's [\d,]+ rows needs"):
        driprec.read_interactions(planted.get_platform().events)
    with pytest.raises(LimitError, match="Training"):
        driprec.fit(log)
    with pytest.raises(LimitError, match="180,000 rows"):
        model.recommend(k=200)
    with pytest.raises(LimitError, match="216,000 rows"):  # k exceeds the catalogue size
        model.recommend(k=10_000)
