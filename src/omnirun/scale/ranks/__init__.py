"""Pipeline parallelism: a backbone's layers spread over several processes."""
