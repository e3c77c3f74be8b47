def log(args, metrics, step_key):
    print(metrics)
