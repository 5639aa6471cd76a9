"""Where a job's results go, a result folder or an `output_file`: the format, the writer and the readers."""
