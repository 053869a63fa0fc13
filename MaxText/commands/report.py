"""Write one HTML page on a run: its curves, goodput, restarts and keys.

maxloom report run_name=demo
maxloom report run_name=demo 'report_runs=[wider,/elsewhere/longer]' report_path=compared.html
"""

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.pyconfig import Request, load
from MaxText.run.folder import RunFolder
from MaxText.telemetry.files import EVENTS, METRICS, read_records
from MaxText.telemetry.report import Run, render


def run(request: Request) -> None:
    config = load(request)
    keys, parent = config.telemetry, storage.locate(config.run.base_output_directory)
    folders = [RunFolder.named(config.run)] if config.run.run_name or not keys.report_runs else []
    for name in keys.report_runs:
        is_name = "/" not in name and ((parent / name).exists() or not storage.locate(name).exists())
        folders.append(RunFolder(parent / name if is_name else storage.locate(name)))
    folders = list(dict.fromkeys(folders))
    names = [folder.path.name for folder in folders]
    runs = [_read(folder, ambiguous=names.count(folder.path.name) > 1) for folder in folders]
    page = storage.locate(keys.report_path) if keys.report_path else folders[0].path / "report.html"
    try:
        storage.write(page, render(runs, load(Request()).flat()).encode(errors="replace"))
    except OSError as error:
        raise Refusal(f"{page} cannot be written: {storage.reason(error)}. Set report_path to another file.") from None
    console.say(f"Wrote {page}")


def _read(folder: RunFolder, ambiguous: bool) -> Run:
    if not folder.config.exists():
        raise Refusal(f"There is no run in {folder.path}. Check run_name, report_runs and base_output_directory.")
    name = str(folder.path) if ambiguous else folder.path.name
    return Run(name, read_records(folder.path / METRICS), read_records(folder.path / EVENTS), folder.saved_keys())
