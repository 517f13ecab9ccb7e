"""The parts that check results: the tests, losses against a CPU's, and a resume."""

from benchmarks.gpu_check.part import Failed, Part
from benchmarks.runs import events, logged

TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}
ON_CPU = {"run.device": "cpu", "run.kernels": "auto", "train.precision": "fp32"}


def tests(part: Part) -> None:
    run_tests(part, part.options.sizes.test_arguments)


def run_tests(part: Part, selections: list[list[str]]) -> None:
    """Each selection has the arguments of one pytest process."""
    pytest = "-m", "pytest", "-q", "-p", "no:cacheprovider"
    jobs = [part.start(f"pytest-{number}", *pytest, *words) for number, words in enumerate(selections)]
    part.wait(*jobs, until=lambda: all(job.process.poll() is not None for job in jobs) or part.is_late)
    for job, words in zip(jobs, selections, strict=True):
        part.figures[" ".join(words)] = job.last_line(of_errors=False)
    if failed := [job.name for job in jobs if job.process.returncode]:
        raise Failed(f"{', '.join(failed)} {'ran out of time or failed' if part.is_late else 'failed'}")


def losses(part: Part) -> None:
    """`tiny` learns real text in bf16, step for step as it does on a CPU in fp32."""
    settings = part.options.sizes.compared
    part.wait(part.train("cpu", settings | ON_CPU), part.train("gpu", settings | {"train.precision": "bf16"}))
    first, *_, last = column(part, "gpu", "loss")
    part.figures |= {"steps": settings["train.steps"], "first loss": first, "last loss": last}
    compare_with_cpu(part, "gpu", "bf16")
    if not last < first:
        raise Failed("the loss did not fall")


def resume(part: Part) -> None:
    """With train.deterministic, a run that stops halfway and goes on repeats an unbroken one exactly."""
    settings = part.options.sizes.compared | {"train.deterministic": True, "model.dropout": 0.1}
    halfway = settings["train.steps"] // 2
    unbroken = part.train("unbroken", settings)
    part.wait(part.train("resumed", settings | {"train.stop_after": halfway}, name="first-half"))
    part.wait(unbroken, part.train("resumed", settings))
    resumed_at = [event["step"] for event in events(part.scratch / "resumed", "resume")]
    if resumed_at != [halfway]:
        raise Failed(f"the run did not go on from step {halfway}")
    part.figures["resumed at step"] = halfway
    for key in ("loss", "grad_norm"):
        if column(part, "resumed", key) != column(part, "unbroken", key):
            raise Failed(f"{key} differs from the unbroken run's")
    part.figures["losses and gradient norms"] = "bit-equal"


def column(part: Part, run: str, key: str) -> list[float]:
    """A value that is not finite is logged as null."""
    return [float("nan") if line[key] is None else line[key] for line in logged(part.scratch / run)]


def compare_with_cpu(part: Part, run: str, precision: str) -> None:
    pairs = zip(column(part, run, "loss"), column(part, "cpu", "loss"), strict=True)
    differences = [abs(found / expected - 1) for found, expected in pairs]
    part.figures[f"{run}: largest relative difference from the CPU's loss"] = max(differences)
    if not all(difference <= TOLERANCE[precision] for difference in differences):
        raise Failed(f"{run}: a loss in {precision} is more than {TOLERANCE[precision]:g} from the CPU's")
