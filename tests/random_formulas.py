"""Small random tasks that use every operation, reducer and kind of index."""

from tensorset.ir import expr as ir
from tensorset.ir.compute import compute, placeholder, reduce_axis, reduce_over
from tensorset.ir.index import as_index, larger, smaller
from tensorset.ir.scalars import OPERATIONS
from tensorset.tasks.task import Task

DTYPES = ["float32"] * 6 + ["int32", "int64", "bool"]
CONSTANTS = {"float32": (0.5, -2, 3, 0.1, 6), "bool": (True, False)}


def random_task(random):
    tensors = []
    for number in range(random.randint(1, 3)):
        tensors.append(_stage(random, tensors, f"stage{number}"))
    stages = [tensor for tensor in tensors if tensor.formula]
    return Task.of(*stages[-random.randint(1, 2) :])


def _shape(random):
    return [random.choice((1, 2, 3, 4, 6)) for _ in range(random.randint(0, 3))]


def _stage(random, tensors, name):
    dtype = random.choice(DTYPES)
    reducer = random.choice(("sum", "sum", "sum", "max", "min", "prod"))
    count = 0 if dtype == "bool" else random.randint(0, 2)
    over = [reduce_axis(f"k{n}", random.choice((1, 2, 3, 4))) for n in range(count)]

    def element(*axes):
        writer = _Writer(random, tensors, [*axes, *(axis.index for axis in over)])
        body = writer.expr(dtype, 3)
        if over and random.random() < 0.6:
            body = writer.expr(dtype, 1)
            for _ in range(random.randint(1, 2)):
                body = body * writer.read(dtype, 1)
        return reduce_over(reducer, over, body)

    return compute(name, _shape(random), element)


class _Writer:
    def __init__(self, random, tensors, axes):
        self.random, self.tensors, self.axes = random, tensors, axes or [as_index(0)]

    def expr(self, dtype, depth):
        random, chance = self.random, self.random.random()
        if depth == 0 or chance < 0.15:
            return self.read(dtype, depth)
        if chance < 0.2:
            return ir.const(random.choice(CONSTANTS.get(dtype, (0, 1, -3, 5))), dtype)
        if chance < 0.25:
            test = random.choice((ir.at_least, ir.same))(self.index(), 1)
            return test if dtype == "bool" else ir.cast(ir.position(self.index()), dtype)
        if chance < 0.35:
            return ir.cast(self.expr(random.choice(DTYPES), depth - 1), dtype)
        fitting = [n for n, o in OPERATIONS.items() if o.result == dtype or dtype in o.dtypes]
        name = random.choice([n for n in fitting if OPERATIONS[n].result in (None, dtype)])
        operation = OPERATIONS[name]
        types = [dtype] * operation.arity
        if operation.result:
            types = [random.choice([d for d in DTYPES if d in operation.dtypes])] * 2
        elif operation.arity == 3:
            types[0] = "bool"
        return ir.op(name, *(self.expr(each, depth - 1) for each in types))

    def index(self):
        random = self.random
        index = random.choice(self.axes)
        if random.random() < 0.4:
            index = index * random.choice((1, 2, -1, 40)) + random.choice(self.axes)
            index += random.randint(-2, 1)
        if random.random() < 0.25:
            divisor = random.randint(2, 3)
            index = random.choice((index // divisor, index % divisor))
        return index

    def read(self, dtype, depth):
        random = self.random
        known = [tensor for tensor in self.tensors if tensor.dtype == dtype]
        if not known or random.random() < 0.3:
            known = [placeholder(f"x{len(self.tensors)}", _shape(random), dtype)]
            self.tensors += known
        tensor, indices, guards = random.choice(known), [], []
        for extent in tensor.shape:
            index, chance = self.index(), random.random()
            if depth and chance < 0.1:
                index = ir.lookup(self.expr("int32", depth - 1), extent)
            elif chance < 0.4:
                index = index % extent
            elif chance < 0.6:
                index = smaller(larger(index, 0), extent - 1)
            else:
                guards.append(ir.within(index, 0, extent))
            indices.append(index)
        return ir.op("if", ir.all_of(*guards), tensor[tuple(indices)], 1)
