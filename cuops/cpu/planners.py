"""Importing this module registers every planner of the back end."""

import cuops.cpu.elementwise
import cuops.cpu.gather
import cuops.cpu.reduce.planner
import cuops.cpu.scatter.extremum_grad
import cuops.cpu.scatter.planner
import cuops.cpu.segment.by_id
import cuops.cpu.segment.edges
import cuops.cpu.segment.prod_grad
import cuops.cpu.segment.reduce
import cuops.cpu.segment.scan
import cuops.cpu.segment.softmax
import cuops.cpu.segment.statistics
import cuops.cpu.sort.axis
import cuops.cpu.sort.quantile
import cuops.cpu.sort.segmented
import cuops.cpu.topk.axis
import cuops.cpu.topk.segmented
