from tightrope import Contract, Op


def join(a, b):
    return a + b


def count(seen):
    return seen + 1


class Scale(Op):
    by: float = 1.0

    def contract(self, x):
        return Contract(output=x)

    def run(self, x):
        return x * self.by
