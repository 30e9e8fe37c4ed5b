"""Pictures. They need Matplotlib, which the ``plot`` extra installs."""
