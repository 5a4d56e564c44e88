"""One reader for each way of laying scans out. Each returns a `Cohort`; `neurocl.data.layouts.discovery` chooses."""
