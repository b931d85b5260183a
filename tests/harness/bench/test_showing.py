from dataclasses import replace

from anycomm.harness.bench._evaluate import failures
from anycomm.harness.bench._nccl_text import nccl_text
from anycomm.harness.bench._rounds import summary
from anycomm.harness.bench._series import set_timing
from anycomm.harness.bench._table import TableFormat, table
from anycomm.harness.results import Baseline, Matrix, Result, Run

MIB = 1 << 20


def result(backend, nbytes, us, **fields):
    known = {"op": "all_gather", "dtype": "float32", "array": "numpy", "ranks": 4, "wrong": 0}
    made = Result(backend=backend, bytes=nbytes, **known | {"in_place": False} | fields)
    set_timing(made, summary([[us]] * 9))
    return made


def rows(results, **fmt):
    return [" ".join(line.plain.split()) for line in table(results, TableFormat(**fmt))]


RIVALS = [
    *(result("shm", 16, 0.5), result("mpi", 16, 1.5)),
    *(result("shm", MIB, 2000), result("mpi", MIB, 2010)),
]


def test_the_winner_is_marked_and_a_tie_is_called_one():
    assert rows(RIVALS)[:5] == [
        "all_gather, float32, 4 ranks, numpy arrays",
        "shm mpi",
        "size time algbw busbw time algbw busbw fastest",
        "16 B 0.500 us* 0.0320 0.0240 1.50 us 0.0107 0.0080 shm 3.00x",
        "1 MiB 2.00 ms= 0.524 0.393 2.01 ms= 0.522 0.391 tie",
    ]


def test_raw_numbers_in_gigabits():
    assert rows(RIVALS, raw=True, unit="Gbps")[3].startswith("16 0.500 0.256000 0.192000 1.500")


def test_a_narrow_terminal_gets_blocks_and_no_wrapped_line():
    lines = list(table(RIVALS, TableFormat(width=48)))
    assert max(map(len, lines)) <= 48
    assert sum("16 B" in line for line in lines) == 2


def test_a_wrong_answer_wins_nothing():
    lines = rows([result("fast", 16, 1, wrong=3), result("a", 16, 2), result("b", 16, 4)])
    assert "wrong" in lines[2] and lines[3].endswith("a 2.00x")


def test_a_time_on_two_levels_says_so_unasked():
    assert rows([result("mpi", 16, 2, path="two-level")])[3].endswith(" two-level")
    assert "native" not in rows([result("mpi", 16, 2, path="native")])[3]


def test_the_baseline_is_a_column():
    baseline = Baseline(time_us=4.0, ratio=0.5, ratio_ci=(0.4, 0.6))
    assert "4.00 us 0.500x" in rows([result("shm", 16, 2, baseline=baseline)])[3]


def test_the_matrix_says_what_it_found():
    times = [[None, 5.0], [900.0, None]]
    matrix = Matrix(time_us=times, slow_links=[(1, 0)], late_us=[0, 4e3], late_ranks=[1])
    text = "\n".join(rows([result("shm", 16, 900, op="matrix", matrix=matrix)]))
    assert "0 - 5.00 us\n1 900 us -" in text
    assert "slow link 1 -> 0: 900 us" in text and "late rank 1: it arrives 4.00 ms" in text


def test_nccl_tests_layout_has_both_halves():
    outside = result("shm", MIB, 100, count=65536)
    inside = result("shm", MIB, 50, count=65536, in_place=True)
    lines = list(nccl_text(Run(results=[outside, inside, result("shm", 2 * MIB, 200)])))
    first, second = (" ".join(line.split()) for line in lines if not line.startswith("#"))
    assert first == "1048576 65536 float none -1 100.0 10.49 7.86 0 50.00 20.97 15.73 0"
    assert second.endswith("0 N/A N/A N/A N/A")
    assert "# Out of bounds values : 0 OK" in lines


def test_the_gate_takes_each_series_peak_in_the_chosen_unit():
    run = Run(results=RIVALS)
    assert not list(failures(run, 0.39, "GBps")) and not list(failures(run, 3, "Gbps"))
    (failure,) = failures(run, 0.392, "GBps")
    assert failure.startswith("mpi/numpy") and "0.3913 GB/s, under the required 0.392" in failure


def test_a_series_that_never_ran_fails_the_gate():
    skipped = replace(result("mpi", 16, 1), time_us=None, busbw=None, skipped="no memory")
    assert len(list(failures(Run(results=[RIVALS[0], skipped]), 0.001, "GBps"))) == 1
    assert list(failures(Run(results=[skipped]), None, "GBps")) == ["nothing was measured"]
