"""What users hold: fits, effects, bootstraps and sensitivity analyses. Statuses become exceptions here."""
