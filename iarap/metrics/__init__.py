"""Error metrics and defect detection for poses and fitted fields."""
