import ntpath
from pathlib import Path, PureWindowsPath

from vlm_pipeline.runs.export.documents import _below_drive
from vlm_pipeline.storage import paths


def test_folders_on_two_drives_have_none_in_common(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(paths.os, "path", ntpath)
        found = [paths.common_folder([r"C:\photos\a", other]) for other in (r"c:\photos\b", r"D:\photos", r"\\nas\x\y")]
    assert found == [Path(r"C:\photos"), None, None]


def test_a_drive_becomes_a_folder():
    assert _below_drive(PureWindowsPath(r"D:\scans\a.pdf")) == PureWindowsPath(r"D\scans\a.pdf")
    assert _below_drive(PureWindowsPath(r"\\nas\x\a.pdf")) == PureWindowsPath(r"nas\x\a.pdf")


def test_names_fold_by_case_and_by_how_accents_are_spelt():
    assert paths.folded("CAFE\u0301") == paths.folded("caf\xe9") != paths.folded("cafe")
