"""Non-maximum suppression as a custom operator: `kpad run model.onnx --plugin examples/nms.py`.

The node `example.NMS` takes boxes as two opposite corners (y1, x1, y2, x2), and their scores. It
gives the indices of the boxes that it keeps, best first.
"""

from kpad.operators import AtMost, Input, Operator, Variable, as_long_as, loop, register, when


def overlap_of(boxes, i, j):
    """Intersection over union."""

    def low(box, axis):
        return boxes[box, axis].min(boxes[box, axis + 2])

    def high(box, axis):
        return boxes[box, axis].max(boxes[box, axis + 2])

    def area(box):
        return (high(box, 0) - low(box, 0)) * (high(box, 1) - low(box, 1))

    def shared(axis):
        return (high(i, axis).min(high(j, axis)) - low(i, axis).max(low(j, axis))).max(0)

    common = shared(0) * shared(1)
    return common / (area(i) + area(j) - common)


def suppress(boxes, scores, kept, count, *, overlap):
    """Builds the kernel. `kept` holds the chosen boxes, followed by those that are still open."""
    chosen, end = Variable(0), Variable(scores.shape[0])
    with loop(scores.shape[0]) as i:
        kept[i] = i
    with as_long_as(lambda: chosen.get() < end.get()):
        first, best = chosen.get(), Variable(chosen.get())
        with loop(end.get(), first) as i, when(scores[kept[i]] > scores[kept[best.get()]]):
            best.set(i)
        winner, survivors = kept[best.get()], Variable(first + 1)
        # Moving the earlier boxes up by one keeps their order, which decides ties.
        with loop(best.get() - first) as step:
            kept[best.get() - step] = kept[best.get() - step - 1]
        kept[first] = winner
        with loop(end.get(), first + 1) as i, when(~(overlap_of(boxes, winner, kept[i]) > overlap)):
            kept[survivors.get()] = kept[i]
            survivors.add(1)
        end.set(survivors.get())
        chosen.add(1)
    count[()] = chosen.get()


NMS = Operator(
    name="example.NMS",
    inputs=[Input("float32", ["n", 4]), Input("float32", ["n"])],
    outputs=["int64"],
    attributes={"overlap": 0.5},
    shapes=lambda boxes, scores, overlap: [[AtMost(scores[0])]],
    kernel=suppress,
)
register(NMS)
