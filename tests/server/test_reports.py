"""Only driprec's own pages under the reports directory are listed and read."""

import json
import os
import shutil

from driprec.server.reports import list_reports, read_report


def test_reports_are_listed_with_their_verdicts(server, reports_directory, markup):
    reports = server.fetch_json("/explorer/reports")["reports"]
    assert [(report["name"], report["title"]) for report in reports] == [
        ("autumn.html", f"Campaign {markup.title}"),
        ("tests/report.html", "Evaluation"),
    ]
    assert "als" in reports[1]["verdict"]
    content = server.fetch_json("/explorer/report", {"name": "tests/report.html"})["html"]
    assert content == (reports_directory / "tests" / "report.html").read_text()
    response = server.send_request("/explorer/report", {"name": "tests/results.csv"})
    assert (response.status, "no such report" in json.loads(response.text)["detail"]) == (404, True)


def test_no_other_file_is_listed_or_read(reports_directory, tmp_path):
    report, directory = reports_directory / "autumn.html", tmp_path / "reports"
    (directory / ".hidden").mkdir(parents=True)
    for name in ("valid.html", ".hidden/report.html", ".draft.html", "report.txt", "../outside.html"):
        shutil.copy(report, directory / name)
    (directory / "other.html").write_text('<!doctype html><h1>Salaries</h1><meta name="generator" content="driprec">')
    (directory / "link.html").symlink_to(report)
    (directory / "linked").symlink_to(reports_directory)
    os.mkfifo(directory / "pipe.html")
    assert [summary.name for summary in list_reports(directory).reports] == ["valid.html"]
    assert read_report(directory, "valid.html")
    names = [path.name for path in directory.iterdir() if path.name != "valid.html"]
    for name in (*names, ".hidden/report.html", "../outside.html", "linked/autumn.html", str(report), "", "\0"):
        assert read_report(directory, name) is None
