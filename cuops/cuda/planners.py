"""Importing this module registers every planner of the back end."""

import cuops.cuda.elementwise
import cuops.cuda.gather
import cuops.cuda.reduce.extremum_grad
import cuops.cuda.reduce.planner
import cuops.cuda.scatter.deterministic
import cuops.cuda.scatter.extremum_grad
import cuops.cuda.scatter.planner
import cuops.cuda.scatter.prod_grad
import cuops.cuda.segment.by_id
import cuops.cuda.segment.edges
import cuops.cuda.segment.reduce
import cuops.cuda.segment.scan
import cuops.cuda.segment.softmax
import cuops.cuda.segment.statistics
import cuops.cuda.segment.validation
import cuops.cuda.sort.axis
import cuops.cuda.sort.quantile
import cuops.cuda.sort.segmented
import cuops.cuda.topk.axis
import cuops.cuda.topk.segmented
