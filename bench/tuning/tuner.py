"""The order of the runs: one to learn the framework, one to record, then rounds of candidates."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from pathlib import Path

from primitive_cache.bench import advice, frameworks
from primitive_cache.bench.streams import readers
from primitive_cache.bench.tuning import candidates, running, verdict
from primitive_cache.bench.tuning.candidates import Candidate
from primitive_cache.bench.tuning.verdict import Noise, Trial
from primitive_cache.envconfig import child_environment
from primitive_cache.errors import InputError

# A candidate is stopped when it has taken so many times the first run's time, and so many seconds.
_PATIENCE, _GRACE = 5, 10
_SOME_ADVICE = {"PRIMITIVE_CACHE_SIZE": "0"}


class Tuner:
    def __init__(
        self, command: Sequence[str], framework: str, rounds: int, tell: Callable[[str], None]
    ) -> None:
        self.framework = framework
        self.trials = [Trial(Candidate("as it is", {}))]
        self.runs = 0
        #: Whether the recorded run made no lookup.
        self.is_silent = False
        self._command, self._rounds, self._tell = command, rounds, tell
        self._allocators = candidates.of_allocators(child_environment())
        self._patience = 0.0
        self._plan(candidates.of_caches(framework, "", _SOME_ADVICE))

    def _plan(self, caches: list[Candidate]) -> None:
        #: The most runs in all. The two more in each round are the command as it is, and the pair.
        self.most_runs = 2 + self._rounds * (len(caches) + len(self._allocators) + 2)

    def _announce(self, what: str) -> None:
        self.runs += 1
        self._tell(f"run {self.runs} of at most {self.most_runs}: {what}")

    def run(self) -> None:
        self._announce("as it is, to warm the disk's cache and learn the framework")
        first = running.run(self._command, {})
        if first.failure:
            hint = ". Its input was empty: use a file, not a pipe" * running.is_input_piped()
            raise InputError(f"the command fails as it is: {first.failure}{hint}")
        self.framework = self.framework or frameworks.likeliest(first.loaded)
        self._patience = _PATIENCE * first.seconds + _GRACE
        caches = self._recorded(first.loaded)
        self._plan(caches)
        self.trials += map(Trial, caches + self._allocators)
        for turn in range(self._rounds):
            # Every other round runs backwards, so that a machine's drift falls on all alike.
            for trial in self.trials[:: -1 if turn % 2 else 1]:
                self._measure(trial)
            if not turn and (pair := self._pair()):
                self.trials.append(pair)
                self._measure(pair)

    def _recorded(self, loaded: set[str]) -> list[Candidate]:
        """Return the settings of caches, with the advised one if a recording gives any."""
        source, advised = "", dict[str, str]()
        if self.framework in ("tensorflow", "openvino") and len(loaded) < 2:
            return candidates.of_caches(self.framework, source, advised)
        self._announce("recording it, for the advised capacity")
        with tempfile.TemporaryDirectory() as folder, suppress(InputError):
            path = Path(folder, "run.jsonl.gz")
            record = [sys.executable, "-P", "-m", "primitive_cache", "record", "-o", str(path)]
            record += ["--framework", "openvino"] * ("openvino" in loaded)
            running.run([*record, "--", *self._command], {}, 2 * self._patience)
            self.is_silent = True
            for stream in readers.read_all(path, framework=self.framework * (len(loaded) < 2)):
                result = advice.advise(stream)
                advised |= result.exports if result.verdict == "set" else {}
                source, self.is_silent = stream.source, False
                if stream.framework in frameworks.FRAMEWORKS:
                    self.framework = stream.framework
        return candidates.of_caches(self.framework, source, advised)

    def _measure(self, trial: Trial) -> None:
        if trial.failure:
            return
        self._announce(trial.candidate.name)
        done = running.run(self._command, trial.candidate.exports, self._patience)
        trial.failure = done.failure
        if not done.failure:
            trial.times.append(done.seconds)
            trial.peaks.append(done.peak)

    def _pair(self) -> Trial | None:
        base, *others = self.trials
        noise = Noise.of(self.trials)
        if not base.times or not (first := verdict.best(base, others, noise)):
            return None
        others = [t for t in others if t.times and first.candidate.goes_with(t.candidate)]
        second = verdict.best(base, others, noise) or min(
            others, key=attrgetter("peak"), default=None
        )
        if second is None:
            return None
        a, b = first.candidate, second.candidate
        return Trial(Candidate(f"{a.name} + {b.name}", a.exports | b.exports))

    def choice(self) -> Trial | None:
        """Return None if the command has not been measured as it is."""
        base = self.trials[0]
        return (
            (verdict.best(base, self.trials, Noise.of(self.trials)) or base) if base.times else None
        )
