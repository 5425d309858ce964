"""Every figure of the cost model that was fitted, measured or assumed, by source. Each comment opens with the unit.

An estimate was chosen by judgement, and no fit or run of its own stands behind it. Every value for the CPU is one.
Only the whole model is checked, in experiments/results. A device's and a link's own figures are in the presets, and
the search's thresholds are beside the code that uses them.
"""

# Source: the kernels that experiments/kernel_tables timed.
TABLE_PRESET = "h200"  # the GPU whose times the tables hold
FP32_REACHED = 0.76  # share of a data sheet's float32 rate that a large product reaches
COLD_LAUNCH = 1.6  # times an empty kernel's time in a CUDA graph: the least that a kernel of a step takes
BLEND_POWER = 3  # of the norm that joins a kernel's traffic, its matrix arithmetic and its cores' other work
MATRIX_WASTE = 1.3  # times a kernel's arithmetic at the best rate: the most that faster matrix units shorten

# Source: the H100's and H200's are from those kernels. The others are that times what large products reach there, over
# what they reach on an H100, in ai-dynamo/aiconfigurator's timings at 095f58a51. The last two are estimates.
# Share of a data sheet's rate that a large product reaches on the matrix units. An unknown GPU gets the H100's.
MATRIX_REACHED = {"h100": 0.78, "a100": 0.83, "b200": 0.66, "gb200": 0.66, "l40s": 0.6, "h20": 0.92, "v100": 0.72}
BEFORE_HOPPER = ("v100", "a100", "l40s", "workstation")  # FlashAttention-2 does as well there as cuDNN's does later

# Source: those kernels, and the profiles of the workloads that experiments/gpu_predictions.py lists as `STUDIED`.
FUSED_LAUNCH = {"cuda": 1.1, "cpu": 1.0}  # least kernel times: a generated kernel's launch, with the gap before it
# Bytes a second on the tables' GPU, and launches.
GENERATED_KINDS = {
    "pointwise": (4.27e12, 1),
    "broadcast": (3.6e12, 1),  # it reads a vector for each channel too
    "rows": (3.9e12, 1),  # a reduction whose sums stay in registers until they are applied
    "columns": (3.1e12, 2.3),  # a sum across rows, such as a bias's gradient
    "moments": (2.7e12, 2.8),  # means and variances across rows
    "slopes": (3.3e12, 3.7),  # the sums that such a normalisation's backward needs
}
# Seconds of the tables' GPU's cores for an element, forward and backward, by trait. Pooling's are for each visit.
ELEMENT_SECONDS = {
    "costly": (1.33e-12, 1.9e-12),
    "smooth": (0.35e-12, 0.55e-12),
    "random": (3.3e-12, 0.0),
    "max_pool": (0.75e-12, 0.65e-12),
    "avg_pool": (0.16e-12, 0.5e-12),
}
# Times the tables' time, which is that of cuDNN's first choice: where it may try others. By table.
TUNED_CONVOLUTIONS = {"convolutions": 0.96, "grouped_convolutions": 0.85}
MIXED_SHARE = 0.3  # share of a pass across rows that it adds to a kernel that sums along them too
PARTIAL_SUM_LAUNCHES = 8  # launches' time that torch takes to add up what that kernel leaves, for each vector
GROUP_LAUNCHES = 3  # launches that combine the channels of a group, each way
STORE_LAUNCHES = 5  # launches' time that the copy into a bucket of gradients takes at least
HALF_UPDATE_SLOWDOWN = 1.23  # times the time for a byte: an update of 16-bit weights, over one of float32
# Shares of its arithmetic's time that a kernel loses to a lower clock: among the tables' kernels, over an idle GPU,
# and in a step, over the tables. The second is for products and attention, which reach a GPU's limit of power.
BUSY_SLOWDOWN, SUSTAINED_SLOWDOWN = 0.1, 0.1
TIMED_GAP = 0.4  # least kernel times: the gap before a kernel, which timing a layer alone leaves out
UPDATE_SHARE = {"cuda": 0.8, "cpu": 1.0}  # share of a plain copy's rate that the optimizers' kernels reach
SOFTMAX_SLOWDOWN = {"cuda": 1.14, "cpu": 2.0}  # times its traffic: what a chunked loss takes between its products
STREAMS_REALISED = 0.35  # share of what streams save in the schedule, which sees neither waits for memory nor caches
# A model's branches: the share of its convolutions' time that lies off their longest chain. A shortcut has less.
LEAST_BRANCHES = 0.12
BRANCHES_SAVED = 0.25  # share of the step that streams save further, for each share of branches beyond that
# Shares of the peak that further streams typically add, by what they have to run beside the main chain.
STREAMS_SHARES = {"little": 0.012, "biases' sums": 0.035, "grouped convolutions": 0.1, "branches": 0.25}

# Source: those workloads, on the host of one H200.
PYTHON_SECONDS = 1.6e-3  # seconds a step, for autograd, the optimizer and the graphs' launches
PYTHON_PARAMETER_SECONDS = 1.7e-5  # seconds more, for each tensor that gets a gradient

# Source: DenseNet-121's layers at batch 64 in bf16, each timed alone on one H200.
# Times their launches and traffic: what torch's channels-last kernels take on a GPU, unfused.
CHANNELS_LAST_SLOWDOWN = {"batch_norm": 2.5, "joins": 3.3, "max_pool": 5.0, "avg_pool": 12.5}  # by trait

# Source: fitted to the runs in experiments/many_node_runs.toml. experiments/collective_fit.py prints the best values.
TREE_FILL = 5.0  # latencies: the most that filling a tree's pipeline takes, since NCCL's chunks stop growing
TREE_EXPOSED = 0.1  # share of the faster tier's time that a tree fails to hide behind the slower tier's

# Source: those runs fit 2 to 5 equally. NCCL's tuning model gives a ring's hops 3.4 us in a node and 14 us between
# nodes in its protocol for large messages: about 1 + 2.5 times the presets' latencies.
RING_FILL = 2.5  # latencies: the most that filling a ring takes

# Source: read off the sends among those runs, with no independent check.
CHANNEL_GAIN = 1.75  # times the rate, for twice as many channels to a peer on another node

# Source: NCCL's tuning model takes about this for its plain and its all-gather trees. Not checked against a run.
TREE_EFFICIENCY = 0.75  # share of the cards' rate that a tree of over two nodes reaches, if the GPUs do its sums

# Source: without NVLS, all-reduce's rate is within a tenth of its two halves'.
NVLS_GAIN = 1.2  # times the rate of all-gather and reduce-scatter, above which a node's switch is taken to do the sums

# Source: estimates of what kernels reach and launch. A measured device has the first two in its figures.
MATRIX_EFFICIENCY = 0.7  # share of a data sheet's arithmetic that good kernels reach
BANDWIDTH_EFFICIENCY = {"cuda": 0.89, "cpu": 0.85}  # share of a data sheet's bandwidth that they reach
ATTENTION_EFFICIENCY = 0.45  # share of a matrix product's rate: softmax and dropout run between the products
# Elements: a matrix product runs at half speed when a dim is this short, by its operands' bytes.
HALF_SPEED_LENGTH = {"cuda": {4: 24, 2: 48}, "cpu": {4: 12, 2: 12}}
SHORTER_EXPOSED = 0.3  # share of the shorter of a product's arithmetic and traffic that the longer does not hide
MOST_BACKWARD_PRODUCTS = 2.5  # forwards: the most that the backward of a layer of matrix products takes
CPU_FUSED_SHARE = 0.8  # share of a plain copy's rate that generated kernels reach on a CPU
FUSED_SHARE = 0.4  # share of its own time that an elementwise layer adds to the kernel that it joins, in the search
FUSED_REPLAY_PASSES = 2, 0.5  # passes over a tensor to recompute it in a kernel: if backward reads it, and if not
FRESH_WRITES = {"cuda": 1.0, "cpu": 2.5}  # times the bytes: a CPU's new tensor is not cached, and may take page faults
LOSS_KERNELS = 12  # launches for the loss, with the copies into and out of the graphs
OPTIMIZER_KERNELS = {"cuda": 0.3, "cpu": 3}  # launches for each tensor that gets a gradient

# Source: AdamW on state in pinned memory moved 41 GB/s each way on one H200, whose copies in one direction reach 55.
DUPLEX_SHARE = 0.75  # share of the host link's rate that each way gets, while both are in use

# Source: estimates of the host's overheads.
GRAPH_LAUNCH_SECONDS = 2e-5  # seconds to launch a CUDA graph
HOST_COPY_SECONDS = 1e-5  # seconds before a copy to or from the host moves its bytes
OFFLOAD_SECONDS = 3e-5  # seconds that an offloaded tensor adds: its two copies each cut a region in two
EAGER_LAYER_SECONDS = 5e-5, 6e-5  # seconds of Python and autograd around a layer's forward and backward, on the CPU
EAGER_TENSOR_SECONDS = 1.5e-5  # seconds of Python for each tensor that is packed, unpacked or converted, on the CPU

# Source: estimates of how kernels share a GPU between streams. The runtime's scheduler gets these in its `Rates`.
ROOFLINE_REACHED = 0.7  # share of a data sheet's rate at which a kernel has the GPU to itself
RAMP_SECONDS = 5e-6  # seconds of the GPU that a kernel leaves unused while it starts and drains
LEAST_FILL = 0.15  # share of the GPU that the smallest kernel keeps busy
CROSSING_SECONDS = 1e-6  # seconds by which an edge between streams delays its kernel

# Source: estimates of the memory that tensors cannot use. experiments/results/gpu_memory.md checks whole peaks.
USABLE_SHARE = 0.98  # GiB that CUDA can allocate, for each gigabyte in a GPU's name
ALLOCATOR_SHARE = {"cuda": 0.96, "cpu": 1.0}  # share of a budget to aim at; the rest is for rounding and fragmentation
LIBRARY_BYTES = {"cuda": 64 * 2**20, "cpu": 0}  # bytes of cuBLAS's and cuDNN's workspaces
PACKING_WASTE = 0.1  # share of the small parameters and their state that stays empty in the allocator's segments

# Source: estimates from others' reports. NCCL's buffers are larger where the switch does the sums (NVLS).
CONTEXT_BYTES = 700 * 10**6  # bytes of CUDA's context, with the libraries' kernels that a step loads
COMMUNICATOR_BYTES = 500 * 10**6, 1600 * 10**6  # bytes for each group of ranks: without NVLS, and with it

# Source: estimates. In NVIDIA/nccl#1428, a product beside an all-gather on A100s took 1.76 times as long, and NCCL's
# author puts a collective's traffic to memory at up to three times what it sends. These give 1.8 times there.
COLLECTIVE_PASSES = 3  # times the bytes sent: the traffic to memory, which the compute beside it must do without
COLLECTIVE_CORES = 0.05  # share of a GPU's cores that a running collective keeps from the compute
COLLECTIVE_YIELDS = 0.5  # share of that traffic's time that the collective loses in turn, while the compute runs

# Source: Sinha et al. (SC 2022) found equal GPUs to vary by 8% on average, across large clusters. That is taken as the
# span of a box plot's whiskers, or 5.4 standard deviations. Their outliers, up to 1.5 times slower, are left out.
GPU_DEVIATION = 0.08 / 5.4  # share of a kernel's time: its standard deviation among GPUs of one kind

# Source: the checks in experiments/results, under "Predictions". Real over predicted, less 1: the least and the most.
TABLE_FAMILIES = ("h100", "h200")  # the GPUs that were checked
STEP_ERRORS = {
    "layers timed": (-0.09, 0.18),
    "kernel tables": (-0.12, 0.18),  # no narrower than with layers timed, though the checks reach only 0.14
    "other device": (-0.18, 0.25),  # an estimate: only the published runs on A100s check it
    "unfused": (-0.15, 0.35),
    "several GPUs": (-0.18, 0.16),
    "cpu": (-0.1, 0.37),
}
PEAK_ERRORS = {"cuda": (-0.15, 0.18), "cpu": (-0.1, 0.1)}  # no check stands behind the CPU's
