"""A test may leave the process anywhere."""

from projects import Project, named


def test_a_failure_is_reported_from_a_working_directory_that_is_gone(tmp_path):
    project = Project(tmp_path)
    project.write(
        "test_it.py",
        """
        def test_it(tmp_path, monkeypatch):
            monkeypatch.chdir(tmp_path)
            tmp_path.rmdir()
            assert False
        """,
    )
    run = project.pytest("--gpucheck", device="sim")
    assert named(run, "failed") == {"test_it"}
    assert "This test ran on gpucheck's simulated GPU" in run.output
