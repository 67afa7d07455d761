"""Results as pages, figures, tables and W&B runs.

`documents` turns a result document into `contents`, which `page`, `exports`, `tracking` and `wandb_report` each show.
"""
