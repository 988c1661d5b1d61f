import pytest

from nereid import cgroups

V1 = {
    "cgroup": "4:memory:/pod/own\n2:cpu,cpuacct:/pod/own\n1:cpuset:/\n0::/\n",
    "mountinfo": "1 0 0:1 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
    "2 0 0:2 {root} {top}/cpu rw shared:1 - cgroup cgroup rw,cpu,cpuacct\n"
    "3 0 0:3 / {top}/unified rw - cgroup2 cgroup2 rw\n",
}
V2 = {"cgroup": "0::/pod/own\n", "mountinfo": "1 0 0:1 {root} {top} rw - cgroup2 cgroup2 rw\n"}


def v1_limits(group, quota, memory):
    return {
        f"cpu/{group}/cpu.cfs_quota_us": quota,
        f"cpu/{group}/cpu.cfs_period_us": 100000,
        f"memory/{group}/memory.limit_in_bytes": memory,
    }


def v2_limits(group, quota, memory):
    return {f"{group}/cpu.max": f"{quota} 100000", f"{group}/memory.max": memory}


@pytest.mark.parametrize(
    ("proc", "root", "files", "expected"),
    [
        (V1, "/", v1_limits("pod/own", 150000, 2**62) | v1_limits("pod", -1, 900), (1.5, 900)),
        (V1, "/pod/own", v1_limits(".", 200000, 500), (2, 500)),
        (V2, "/", v2_limits("pod/own", "max", 700) | v2_limits("pod", 50000, 800), (0.5, 700)),
        (V2, "/", v2_limits("pod/own", "max", "max") | v2_limits("other", 1, 1), (None, None)),
        ({}, "/", {}, (None, None)),
    ],
    ids=["v1", "v1 in a container", "v2", "no limit", "no cgroups"],
)
def test_the_tightest_limit_of_the_own_group_and_those_above(tmp_path, proc, root, files, expected):
    top = tmp_path / "sys fs"
    for name, text in proc.items():
        (tmp_path / name).write_text(text.format(root=root, top=str(top).replace(" ", r"\040")))
    for name, value in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{value}\n")
    assert (cgroups.cpu_limit(tmp_path), cgroups.memory_limit(tmp_path)) == expected
