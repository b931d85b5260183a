import pytest

from harness.report.samples import ALL_REDUCE, OSU_ALLGATHER, OSU_BW, read_text, results_of


def test_bandwidth(tmp_path):
    found = read_text(tmp_path, OSU_BW)
    first, _, last = results_of(found)
    assert (first.op, first.ranks, first.dtype, first.device) == ("bandwidth", 2, "int8", "cuda")
    assert (last.bytes, last.algbw, last.busbw, last.wrong) == (1048576, 20.97152, 20.97152, None)
    assert last.time_us == pytest.approx(50)
    assert found.warnings == []


def test_two_way_bandwidth_has_the_time_of_one_message(tmp_path):
    log = OSU_BW.replace("Bandwidth Test", "Bi-Directional Bandwidth Test")
    last = results_of(read_text(tmp_path, log))[-1]
    assert (last.op, last.algbw, last.time_us) == ("bibandwidth", 20.97152, pytest.approx(50))


@pytest.mark.parametrize(
    ("title", "op", "size", "busbw"),
    [
        ("MPI Allgather", "all_gather", 4e6, 12),
        ("MPI All-to-All Personalized Exchange", "all_to_all", 4e6, 12),
        ("MPI Gather", "gather", 4e6, 12),
        ("MPI-ROCM Scatter", "scatter", 4e6, 12),
        ("NCCL-CUDA Allreduce", "all_reduce", 1e6, 6),
        ("MPI Reduce_scatter", "reduce_scatter", 1e6, 3),
        ("MPI Broadcast Persistent", "broadcast", 1e6, 4),
        ("MPI", "pingpong", 1e6, 4),
        ("MPI_Put", "mpi_put_latency", 1e6, None),
    ],
)
def test_sizes_become_ours(tmp_path, title, op, size, busbw):
    found = read_text(tmp_path, OSU_ALLGATHER.replace("MPI Allgather", title), ranks=4)
    last = results_of(found)[-1]
    assert (last.op, last.bytes, last.busbw) == (op, size, busbw)
    assert (last.time_us, last.p99_us, last.wrong) == (250, 300, 0)


def test_without_ranks_the_figures_are_kept_and_no_bandwidth_is_made_up(tmp_path):
    found = read_text(tmp_path, OSU_ALLGATHER)
    last = results_of(found)[-1]
    assert (last.bytes, last.time_us, last.ranks) == (1000000, 250, None)
    assert last.algbw is last.busbw is None
    assert "one rank's share" in found.warnings[0]


def test_failed_validation_is_wrong_data(tmp_path):
    found = read_text(tmp_path, OSU_ALLGATHER.replace("Pass", "Fail", 1), ranks=4)
    assert found.wrong_data() == ["run.log: osu all_gather gave wrong data in 1 measurement"]


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (
            "# OSU MPI Barrier Latency Test v7.4\n# Avg Latency(us)\n      3.25\n",
            ("barrier", 0, 3.25),
        ),
        (
            "# OSU MPI Latency Test v5.3\n# Size     Latency (us)\n0     0.21\n",
            ("pingpong", 0, 0.21),
        ),
        (
            "# OSU MPI Non-blocking Allreduce Latency Test v7.4\n"
            "# Overall = Coll. Init + Compute + MPI_Test + MPI_Wait\n\n"
            "# Size    Overall(us)    Compute(us)    Pure Comm.(us)    Overlap(%)\n"
            "8    9.00    5.00    4.50    11.11\n",
            ("all_reduce", 8, 4.5),
        ),
        (
            "# OSU MPI Multiple Bandwidth / Message Rate Test v7.4\n"
            "# [ pairs: 2 ] [ window size: 64 ]\n"
            "# Size    MB/s    Messages/s\n8  16.00  2000000.00\n",
            ("multiple_bandwidth_message_rate", 8, 0.5),
        ),
        ("# Size     Latency (us)\n8     0.21\n", (None, 8, 0.21)),
    ],
)
def test_other_headings(tmp_path, log, expected):
    (result,) = results_of(read_text(tmp_path, log))
    assert (result.op, result.bytes, result.time_us) == expected


def test_several_datatypes_under_one_title(tmp_path):
    again = "# Datatype: MPI_FLOAT.\n# Size      Bandwidth (MB/s)\n4     8.00\n"
    found = read_text(tmp_path, OSU_BW + again)
    described = [(result.op, result.dtype) for result in results_of(found)]
    assert described == [("bandwidth", "int8")] * 3 + [("bandwidth", "float32")]


def test_a_number_that_is_cut_off_is_not_believed(tmp_path):
    for end in range(OSU_BW.index("1048576") + 1, len(OSU_BW) - 1):
        found = read_text(tmp_path, OSU_BW[:end])
        assert [result.algbw for result in results_of(found)] == [0.002, 2.048], end
    assert "line 7: cut short" in found.warnings[0]


def test_runs_of_both_programs_among_other_output(tmp_path):
    noise = "2 nodes allocated\n17 42\nreal 0m3.20s\n"
    found = read_text(tmp_path, noise.join(["", OSU_BW, ALL_REDUCE, OSU_ALLGATHER, ""]), ranks=4)
    described = [(run.results[0].op, len(run.results)) for run in found.runs.values()]
    assert described == [("bandwidth", 3), ("all_reduce", 8), ("all_gather", 3)]
    assert found.warnings == []
