"""A graph as two files of C99, and as the sources of an LV2 plug-in around them."""

from spirula.compiler.targets.c.interface import Facts, Interface
from spirula.compiler.targets.c.lv2 import to_lv2
from spirula.compiler.targets.c.source import check_supported, to_c
from spirula.compiler.targets.c.whole import to_labeller

__all__ = ["Facts", "Interface", "check_supported", "to_c", "to_labeller", "to_lv2"]
