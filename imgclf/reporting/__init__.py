"""Terminal output, figures and HTML reports, generated from the files of a run directory."""
