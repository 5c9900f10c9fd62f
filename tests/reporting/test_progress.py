from imgclf.reporting import progress


def test_remaining_time_excludes_compilation(monkeypatch, capsys):
    timestamps = iter([0, 60, 61, 70])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(timestamps))
    with progress.show_progress("Training", "epoch") as update_progress:
        for completed in (0, 1, 2, 11):
            update_progress(completed, 20, "")
    assert capsys.readouterr().err.splitlines() == ["Training: epoch 1/20", "Training: epoch 11/20, 0:00:09 remaining"]
