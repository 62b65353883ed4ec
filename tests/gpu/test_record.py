import shutil

from tests import gpu_record


def test_a_changed_kernel_gets_a_notice(tmp_path):
    package = shutil.copytree(gpu_record.ROOT / "jaxq", tmp_path / "jaxq", ignore=shutil.ignore_patterns("__pycache__"))
    record = {"device": "H100", "date": "2026-01-01", "sources": gpu_record.digest(package)}
    (package / "ops/matmul/api.py").write_text("")
    assert gpu_record.notice(record, gpu_record.digest(package)) is None
    (package / "ops/matmul/mosaic/packed/mma.py").write_text("")
    assert "have changed" in gpu_record.notice(record, gpu_record.digest(package))
