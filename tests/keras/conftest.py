collect_ignore = ["check_layers.py", "write_keras2_fixtures.py"]
