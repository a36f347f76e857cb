"""Preference tuning: DPO and CPO, with the losses of TRL's trainers."""
