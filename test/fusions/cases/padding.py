from fusions.fusion_cases import Fires, Stays

X = "float[N,2,6,6] x, float[3,2,3,3] W => y"
PADS = "[0, 0, 1, 0, 0, 0, 2, 1]"
P = f"p = Pad(x, {PADS})"
WINDOW = "kernel_shape = [3, 3]"


def fires(name, nodes, ops, opset=20):
    return Fires("pad_fusion", name, f"{X} {{ {nodes} }}", ops, opset)


def stays(name, nodes, reason):
    return Stays("pad_fusion", name, f"{X} {{ {nodes} }}", reason)


# fmt: off
CASES = [
    fires("own pads", f"{P} y = Conv <pads = [1, 2, 0, 1], strides = [2, 1]> (p, W)", "Conv"),
    fires("valid", f'{P} y = Conv <auto_pad = "VALID"> (p, W)', "Conv"),
    fires("axes", "p = Pad(x, [1, 2, 3, 0], 0.0, [-1, 2]) y = Conv(p, W)", "Conv"),
    fires("attributes", f"p = Pad <pads = {PADS}> (x) y = Conv(p, W)", "Conv", opset=9),
    fires("max of -inf", f"p = Pad(x, {PADS}, -inf) y = MaxPool <{WINDOW}> (p)", "MaxPool"),
    fires("max after Relu", f"r = Relu(x) p = Pad(r, {PADS}) y = MaxPool <{WINDOW}> (p)",
          "Relu MaxPool"),
    fires("average", f"{P} y = AveragePool <{WINDOW}> (p)", "AveragePool"),
    fires("average that counts pads", f"""{P}
        y = AveragePool <{WINDOW}, pads = [1, 1, 0, 1], count_include_pad = 1> (p)""",
          "AveragePool"),
    fires("norm", f"{P} y = LpPool <{WINDOW}> (p)", "LpPool"),
    stays("value", f"p = Pad(x, {PADS}, 1.0) y = Conv(p, W)", "pad value"),
    stays("mode", f'p = Pad <mode = "reflect"> (x, {PADS}) y = Conv(p, W)', "mode is reflect"),
    stays("same", f'{P} y = Conv <auto_pad = "SAME_UPPER"> (p, W)', "auto_pad"),
    stays("negative", "p = Pad(x, [0, 0, -1, 0, 0, 0, 1, 1]) y = Conv(p, W)", "crops"),
    stays("batch", "p = Pad(x, [1, 0, 1, 1, 0, 0, 1, 1]) y = Conv(p, W)", "batch or channel"),
    stays("max of zeros", f"{P} y = MaxPool <{WINDOW}> (p)", "maximum"),
    stays("indices", f"p = Pad(x, {PADS}, -inf) m, y = MaxPool <{WINDOW}> (p)", "other outputs"),
    stays("average that skips pads", f"{P} y = AveragePool <{WINDOW}, pads = [1, 1, 0, 1]> (p)",
          "counts"),
    stays("ceil", f"{P} y = AveragePool <{WINDOW}, strides = [2, 2], ceil_mode = 1> (p)", "ceil"),
    stays("wider than the window", f"{P} y = AveragePool <kernel_shape = [2, 2]> (p)", "all pad"),
]
