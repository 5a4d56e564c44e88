"""Losses as pure functions of tensors. Public: the three contrastive ones."""

from neurocl.losses.contrastive import eps_sup_info_nce, sup_con, y_aware

__all__ = ["eps_sup_info_nce", "sup_con", "y_aware"]
