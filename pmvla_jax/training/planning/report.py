"""A plan, for people."""

from pmvla_jax.training.planning.planner import Plan


def describe(plan: Plan) -> str:
    verdict = "fits" if plan.fits else "does not fit"
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan.mesh.items())
    traffic = ", ".join(
        f"{kind} {size / 1e9:.2f} GB" for kind, size in plan.collectives.items() if size > 1e7
    )
    excess, seconds = plan.executed_flops / plan.needed_flops, plan.estimated_step_seconds
    layers = "unrolled" if plan.unroll else "scanned"
    rows = {
        "Source": "the compiled step"
        if plan.compiled
        else "an estimate; the `cuda` and `tpu` extras bring compilers",
        "Memory": f"{plan.peak_gib:.1f} of {plan.usable_gib:.1f} usable GiB a device",
        "Layout": f"{mesh}; accumulation {plan.accumulation}; remat {plan.remat}; {layers} layers",
        "FLOPs": f"{plan.needed_flops / 1e12:.1f} T a step needed, {excess:.2f} times that executed",
        "Collectives": traffic or "none to speak of",
        "Time": f"an estimated {seconds:.2f} s per step ({plan.estimated_mfu:.0%} MFU), "
        f"and {plan.estimated_chip_hours:,.0f} chip-hours",
        "Resharding": f"{plan.involuntary_reshardings} involuntary" if plan.involuntary_reshardings else "",
        "Assumes": "; ".join(plan.assumptions),
        "Advice": plan.advice,
    }
    return "".join(
        [
            f"On {plan.hardware} the job {verdict}.\n",
            *(f"  {name:<12}{text}\n" for name, text in rows.items() if text),
        ]
    )
