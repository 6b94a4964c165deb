def render(tables, results):
    return {}
