"""What selective recomputation saves, by the layers' descriptions."""

from megadeep.plan.setting import Setting


def spared_share(setting: Setting) -> float:
    """The share of the layers' activations that the setting's selective recomputation does not keep."""
    load, kept, of_all = setting.load, 0, 0
    for layer, count, _ in (run for _, stages in setting.shares for stage in stages for run in stage.runs):
        kept += count * layer.spec.saved(layer.under(load))
        of_all += count * layer.spec.saved(layer.under(load._replace(selective=False)))
    return 1 - kept / of_all
