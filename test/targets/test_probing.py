import subprocess
import sys

from support import needs_device

COUNT_THREADS = """
import os
from kpad.runtime.compatibility import obstacle_to
from kpad.targets import find_target
before = len(os.listdir("/proc/self/task"))
assert not obstacle_to(find_target("vulkan"))
print(len(os.listdir("/proc/self/task")) - before)
"""


@needs_device("vulkan")
def test_looking_for_a_vulkan_device_leaves_no_threads():
    assert int(subprocess.check_output([sys.executable, "-c", COUNT_THREADS])) == 0
