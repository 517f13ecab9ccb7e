"""The profiler and the compiler, without the parts that need a real GPU."""

import functools
import logging

import torch


def install():
    start_profile, compile_for_gpu = torch.autograd.profiler.profile.__init__, torch.compile

    @functools.wraps(start_profile)
    def profile_host(self, *args, **options):
        """Asked for CUDA's activity, a CPU build's profiler throws inside every operator."""
        start_profile(self, *args, **options | {"use_device": None})

    @functools.wraps(compile_for_gpu)
    def trace_only(model=None, *, backend="inductor", **options):
        """The graphs are traced as usual, but run operator by operator: Triton's kernels cannot run here."""
        if backend == "inductor":
            backend, options = "aot_eager", options | {"mode": None, "options": None}
        return compile_for_gpu(model, backend=backend, **options)

    torch.autograd.profiler.profile.__init__ = profile_host
    torch.compile = trace_only
    # Its warning that a CUDA build lacks Triton. A filter, as torch sets its loggers' levels again and again.
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton" not in record.msg)
