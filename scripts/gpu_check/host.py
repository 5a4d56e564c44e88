"""The benchmark's rows on the loss, the plan, the feed, augmentation and saves."""

from dataclasses import replace

import planned
import scale
import stalls
from workloads import Workload

from gpu_check.check import Check


def measure(check: Check) -> None:
    toy, precision = check.rehearsal, "fp32" if check.rehearsal else check.half_precisions[0]
    cohort = check.tiny_store() if toy else check.store("feed", 2.0, (91, 109, 91), subjects=32, real=True)
    work = Workload(cohort.name, "vit-base", 4, 2, width=16 if toy else None)
    # First, since it reads the process's peak.
    with check.attempt("loss_8192_gb"):
        figures = scale.large_loss(check.scratch, precision, 256 if toy else 8192)
        check.report("loss_8192_gb", value=figures["extra_peak_bytes"] / 1e9)
    with check.attempt("plan_memory_error"):
        figures = planned.memory(replace(work, subjects=4 if toy else 32), check.scratch, precision, {})
        check.report("plan_memory_error", **figures)
    with check.attempt("feed_vs_memcpy"):
        figures = stalls.feed(replace(work, subjects=4 if toy else 64), check.scratch)
        check.report("feed_vs_memcpy", value=figures["ratio"]["median"], seconds=figures["seconds"]["median"])
    with check.attempt("augment_launches"):
        counts = stalls.augment_launches(replace(work, model="vit-tiny"), check.scratch)
        check.judge("augment_launches", all(each["kernels"] for each in counts.values()), **counts[128])
    with check.attempt("save_stall_ratio"):
        figures = stalls.saves(work, check.scratch, precision)
        check.report("save_stall_ratio", value=figures["ratio"]["median"], seconds=figures["stall_seconds"]["median"])
