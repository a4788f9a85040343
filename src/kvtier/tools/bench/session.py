"""One benchmark command: shows its progress, keeps its results saved and cleans up after it."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from rich.console import Console
from rich.text import Text

from kvtier.errors import UserError
from kvtier.printable import printable
from kvtier.tools.bench import machine, report
from kvtier.tools.bench.options import PacedSetup, Setup, SoakSetup
from kvtier.tools.bench.results import Results, Run, save
from kvtier.tools.harness import interrupts

_NOT_SETTINGS = ("systems", "output", "disk_dir", "lmcache_path")
_SECRET_FLAG = re.compile(r"""(--remote|--http-token)[= ]+("[^"]*"|'[^']*'|\S+)""")


class Session:
    def __init__(self, benchmark: str, workload: Any, setup: Setup) -> None:
        self.setup = setup
        own = {name: value for name, value in asdict(setup).items() if name not in _NOT_SETTINGS}
        own["serve_flags"] = _SECRET_FLAG.sub(r"\1 (set)", setup.serve_flags)
        self.results = Results(
            benchmark,
            paced=isinstance(setup, PacedSetup | SoakSetup),
            settings=asdict(workload) | own,
            machine=machine.describe(),
            versions=machine.versions(setup.lmcache_path),
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        )
        self.output = setup.output or Path("bench-results", time.strftime(f"{benchmark}-%F-%H%M%S"))
        self.logs = self.output / "logs"
        self._console = Console(markup=False, highlight=False, soft_wrap=True)
        self._status = self._console.status("")
        self._last_line = 0.0

    def __enter__(self) -> Self:
        try:
            self.output.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot write results: {error}. Choose another --output") from None
        self._exit = ExitStack()
        self._signals = ExitStack()
        self._signals.enter_context(interrupts.ending_on_signals())
        # A socket's path must be short, which one under TMPDIR may not be.
        self.scratch = Path(self._exit.enter_context(TemporaryDirectory(None, "kvtier-", "/tmp")))
        self.socket = self.scratch / "kvtier.sock"
        self._status.start()
        return self

    def __exit__(self, raised: object, *_: object) -> None:
        with self._signals, interrupts.held():
            if interrupts.caught():
                self.results.notes.append("The run was interrupted: these are the results so far")
            with self._exit:
                if self.results.runs:
                    self._save(with_charts=True)  # they are slow to draw, so only now
            with suppress(OSError):  # after SIGHUP there may be no terminal to write to
                self._status.stop()
                if self.results.runs:
                    self._sum_up()
        problems = list(self.results.errors)
        failed = [r.error for run in self.results.runs for r in run.requests if r.error]
        if failed:
            problems.insert(0, f"{len(failed)} requests failed, the first with {failed[0]}")
        if problems and not raised:
            raise UserError("\n".join(problems))

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def note(self, text: str) -> None:
        self.results.notes.append(printable(self.hide_secrets(text)))
        self.say(self.results.notes[-1])

    def fail(self, text: str) -> None:
        """The command will fail, but the other systems' figures are still worth having."""
        self.results.errors.append(printable(self.hide_secrets(text)))
        self.say(self.results.errors[-1])
        self._save()

    def hide_secrets(self, text: str) -> str:
        return text

    def _one_line(self, error: str) -> str:
        return printable(self.hide_secrets(error), keep="")

    def progress(self, text: str) -> None:
        """A live line on a terminal, and a line every ten seconds in a log."""
        interrupts.check()
        self._status.update(Text(printable(text)))
        if not self._console.is_terminal and time.monotonic() > self._last_line + 10:
            self._last_line = time.monotonic()
            self.say(text)

    def add(self, run: Run) -> None:
        for request in run.requests:
            request.error = request.error and self._one_line(request.error)
        run.sources = {self._one_line(source): count for source, count in run.sources.items()}
        self.results.runs.append(run)
        self.say(f"{run.system}, {run.case}" + (" (paced)" if self.results.paced else ""))
        for figure in run.figures:
            self.say(f"  {figure.name}: {figure.show()}  {figure.show_limit()}".rstrip())
        if run.sources:
            counts = ", ".join(f"{source} {count:,.0f}" for source, count in run.sources.items())
            self.say(f"  tokens by source: {counts}")
        self._save()

    @contextmanager
    def disk_folder(self, parent: Path | None = None) -> Iterator[Path]:
        """A new one, by default in --disk-dir."""
        parent = (parent or self.setup.disk_dir).resolve()
        with interrupts.held():
            try:
                folder = TemporaryDirectory(prefix="kvtier-bench-", dir=parent)
            except OSError as error:
                raise UserError(f"cannot make a folder in {parent}: {error.strerror}") from None
            self._exit.callback(folder.cleanup)  # a signal may cut its own removal short
        with folder:
            yield Path(folder.name)

    def _sum_up(self) -> None:
        notes = [note.partition("\n")[0] for note in self.results.notes]
        self.say("\n".join(["", self.results.title, *report.summary(self.results), *notes]))
        self.say(f"Results are in {self.output}: open report.html")
        if not report.can_plot():
            self.say(report.NO_CHARTS)

    def _save(self, with_charts: bool = False) -> None:
        save(self.results, self.output)
        report.write(self.results, self.output, with_charts)
