"""Ways past what hides a model's gradient: its steps, its hard choices and its last operations."""
