"""A container's CPU quota, from mock cgroup files on a machine that claims 64 cores."""

import os
from unittest import mock

import cv2
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from gumpnet import api, parallel
from gumpnet.cli.process import configure_libraries
from gumpnet.parallel import count_usable_cores, get_compute_thread_count, get_scan_thread_count

V1_PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000\n"}


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    def write_files(membership, files, affinity_count=64):
        for name, text in ({"membership": membership} | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "process_cpu_count", lambda: affinity_count)

    monkeypatch.setattr(parallel, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(parallel, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    parallel._read_cpu_quota.cache_clear()
    yield write_files
    parallel._read_cpu_quota.cache_clear()


@pytest.mark.parametrize(
    ("membership", "files", "affinity_count", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 64, 2),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 64, 1),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 64, 3),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64, 64),
        ("0::/\n", {"cpu.max": "800000 100000\n"}, 4, 4),
        ("0::/job/step\n", {"job/cpu.max": "300000 100000\n", "job/step/cpu.max": "max 100000\n"}, 64, 3),
        ("0::/job\n", {"other/cpu.max": "100000 100000\n"}, 64, 64),
        ("4:cpu,cpuacct:/docker/1\n0::/\n", V1_PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "200000\n"}, 64, 2),
        ("4:cpu,cpuacct:/\n", V1_PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n"}, 64, 64),
        ("4:cpuacct,cpu:/a:b\n", {"cpu/a:b/cpu.cfs_quota_us": "1000", "cpu/a:b/cpu.cfs_period_us": "500"}, 64, 2),
        ("", {}, 6, 6),
    ],
)
def test_thread_counts_follow_quota_and_affinity(mock_cgroups, membership, files, affinity_count, expected):
    mock_cgroups(membership, files, affinity_count)
    assert (count_usable_cores(), get_compute_thread_count()) == (expected, expected)
    assert get_scan_thread_count() == min(expected, 8)


@pytest.mark.parametrize(
    ("quota", "requested", "expected"),
    [("200000", "", "2"), ("200000", "64", "2"), ("200000", "1", "1"), ("max", "", "")],
)
def test_command_passes_quota_to_libraries(mock_cgroups, quota, requested, expected):
    mock_cgroups("0::/\n", {"cpu.max": f"{quota} 100000\n"})
    names = ("OMP_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
    with mock.patch.dict(os.environ, dict.fromkeys(names, requested)):
        configure_libraries()
        assert {os.environ[name] for name in names} == {expected}


def test_api_limits_library_threads_only_during_a_call(mock_cgroups, monkeypatch, request):
    def get_thread_counts():
        blas_counts = {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}
        return {torch.get_num_threads(), cv2.getNumThreads(), *blas_counts}

    def raise_thread_counts(*_):
        raise api.GumpError(str(get_thread_counts()))

    mock_cgroups("0::/\n", {"cpu.max": "100000 100000\n"})
    monkeypatch.setattr("gumpnet.training.run.train_folds", raise_thread_counts)
    torch_count, cv2_count = torch.get_num_threads(), cv2.getNumThreads()
    request.addfinalizer(lambda: (torch.set_num_threads(torch_count), cv2.setNumThreads(cv2_count)))
    with threadpool_limits(3, "blas"):
        torch.set_num_threads(3)
        cv2.setNumThreads(3)
        with pytest.raises(api.GumpError, match=r"^\{1\}$"):
            api.train(1)
        assert get_thread_counts() == {3}
