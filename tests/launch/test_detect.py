import pytest

from anycomm import CommError
from anycomm._launch.detect import detect, is_launcher_variable


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


OPEN_MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=a "
)
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 "
MASTER = "MASTER_ADDR=head MASTER_PORT=29500 "
PLAIN = "RANK=5 WORLD_SIZE=8 " + MASTER
TORCHRUN = PLAIN + "LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=none "
PADDLE = (
    "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2 PADDLE_LOCAL_RANK=0 PADDLE_LOCAL_SIZE=1 "
    "PADDLE_MASTER=head:7000 PADDLE_TRAINER_ENDPOINTS=head:7001,other:7001 "
)
SRUN = (
    "SLURM_PROCID=4 SLURM_NTASKS=64 SLURM_STEP_NUM_TASKS=5 SLURM_LOCALID=0 SLURM_JOB_ID=1 "
    "SLURM_STEP_ID=0 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2),1 ENVIRONMENT=BATCH "
    "SLURM_STEP_NODELIST=gpu[07-08,12],cpu1 "
)
SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0 SLURM_JOB_ID=1 ENVIRONMENT=BATCH "
RUN = "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 ANYCOMM_JOB=a "
FLUX = (
    "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 FLUX_JOB_NNODES=2 FLUX_JOB_ID=f1 "
    "PMI_RANK=3 PMI_SIZE=4 "
)
PALS = "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PALS_APID=a "
JSRUN = (
    "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 "
    "JSM_NAMESPACE_LOCAL_SIZE=2 PMIX_RANK=3 PMIX_NAMESPACE=1 LSB_JOBID=7 "
)
PMI = "PMI_RANK=3 PMI_SIZE=4 "
PMIX = "PMIX_RANK=3 PMIX_NAMESPACE=a "
SHELL = "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_JOB_ID=1 SLURM_STEP_ID=0 "
HEAD = ("head", 29500)
ALONE = ("none", 0, 1, 0, 1, None)

CASES = {
    "nothing": ("", ALONE),
    "empty variables": ("RANK= WORLD_SIZE=", ALONE),
    "only an address": (MASTER, ALONE),
    "open mpi": (OPEN_MPI, ("openmpi", 3, 4, 1, 2, None)),
    "mpich": (MPICH, ("mpich", 3, 4, 1, 2, None)),
    "torchrun": (TORCHRUN, ("torchrun", 5, 8, 1, 4, HEAD)),
    "paddle": (PADDLE, ("paddle", 1, 2, 0, 1, ("head", 7001))),
    "srun": (SRUN, ("slurm", 4, 5, 0, 1, ("gpu07", 20101))),
    "srun with a master": (SRUN + MASTER, ("slurm", 4, 5, 0, 1, HEAD)),
    "srun with pmi": (SRUN + MASTER + "PMI_RANK=4 PMI_SIZE=5", ("slurm", 4, 5, 0, 1, HEAD)),
    "slurm, by hand": ("SLURM_PROCID=0 SLURM_NTASKS=2", ("slurm", 0, 2, None, None, None)),
    "sbatch script": (SBATCH, ALONE),
    "salloc shell": (SRUN + "SLURM_STEP_ID=4294967290", ALONE),
    "plain": (PLAIN + "LOCAL_RANK=-1", ("env", 5, 8, None, None, HEAD)),
    "plain, alone": ("WORLD_SIZE=1", ("env", 0, 1, 0, 1, None)),
    "own address": (PLAIN + "ANYCOMM_ADDR=[fd00::1]:9", ("env", 5, 8, None, None, ("fd00::1", 9))),
    "anycomm run": (RUN, ("anycomm", 1, 2, 1, 2, None)),
    "torchrun in srun": (SRUN + TORCHRUN, ("torchrun", 5, 8, 1, 4, HEAD)),
    "torchrun in mpirun": (OPEN_MPI + TORCHRUN, ("torchrun", 5, 8, 1, 4, HEAD)),
    "mpirun in sbatch": (SBATCH + OPEN_MPI, ("openmpi", 3, 4, 1, 2, None)),
    "mpiexec in srun": (SRUN + MPICH, ("mpich", 3, 4, 1, 2, None)),
    "anycomm run in srun": (SRUN + RUN, ("anycomm", 1, 2, 1, 2, None)),
    "mpirun in anycomm run": (RUN + OPEN_MPI, ("openmpi", 3, 4, 1, 2, None)),
    "spawner in srun": (SRUN + PLAIN, ("env", 5, 8, None, None, HEAD)),
    "leftovers in mpirun": (PLAIN + OPEN_MPI, ("openmpi", 3, 4, 1, 2, HEAD)),
    "flux": (FLUX, ("flux", 3, 4, 1, None, None)),
    "flux on one node": (FLUX + "FLUX_JOB_NNODES=1", ("flux", 3, 4, 1, 4, None)),
    "flux without pmi": (FLUX + "PMI_RANK= PMI_SIZE=", ("flux", 3, 4, 1, None, None)),
    "flux in srun": (SRUN + FLUX, ("flux", 3, 4, 1, None, None)),
    "flux in mpiexec": (MPICH + FLUX, ("flux", 3, 4, 1, None, None)),
    "flux in mpirun": (OPEN_MPI + FLUX + "PMIX_NAMESPACE=", ("flux", 3, 4, 1, None, None)),
    "mpiexec in flux": (FLUX + "FLUX_JOB_SIZE=9 " + MPICH, ("mpich", 3, 4, 1, 2, None)),
    "flux's batch script": ("FLUX_URI=local:///run FLUX_ENCLOSING_ID=f1", ALONE),
    "pals": (PALS + PMI, ("pals", 3, 4, 1, 2, None)),
    "pals with pmix": (PALS + PMIX + "WORLD_SIZE=4", ("pals", 3, 4, 1, 2, None)),
    "pals with a wrapper": (PALS + PMIX + PLAIN, ("env", 5, 8, None, None, HEAD)),
    "pals in sbatch": (SBATCH + PALS + PMI, ("pals", 3, 4, 1, 2, None)),
    "srun as pals": (SRUN + MASTER + PALS, ("slurm", 4, 5, 0, 1, HEAD)),
    "jsrun": (JSRUN, ("jsrun", 3, 4, 1, 2, None)),
    "pmi": (PMI, ("mpich", 3, 4, None, None, None)),
    "pmi in sbatch": (SBATCH + PMI, ("mpich", 3, 4, None, None, None)),
    "pmi in srun's shell": (SHELL + PMI, ("mpich", 3, 4, None, None, None)),
    "srun with pmix": (SRUN + MASTER + PMIX, ("slurm", 4, 5, 0, 1, HEAD)),
    "srun's shell with pmix": (
        SHELL + "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.1.0",
        ("slurm", 0, 1, None, None, None),
    ),
    "prterun in srun": (
        SRUN + PMIX + "PRTE_LAUNCHED=1 WORLD_SIZE=4",
        ("pmix", 3, 4, None, None, None),
    ),
    "only settings": (
        "PMIX_MCA_gds=hash PMIX_MCA_ptl_base_PORT=1 PMIX_VERSION=4 PMIX_HOME=/opt PMI_NO_FORK=1 "
        "PMI_MAX_KVS_ENTRIES=9 PALS_PMI=pmix PALS_PORT=1 OMPI_MCA_btl=self",
        ALONE,
    ),
    "told to run alone": (PMIX + "PMI_FD=5 WORLD_SIZE=1", ("env", 0, 1, 0, 1, None)),
    "half a leftover in mpirun": ("WORLD_SIZE=9 " + OPEN_MPI, ("openmpi", 3, 4, 1, 2, None)),
}


@pytest.mark.parametrize("case", CASES)
def test_detects(case):
    text, expected = CASES[case]
    assert detect(variables(text))[:6] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RANK=0", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2", "RANK is not set"),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not set"),
        (PLAIN + "RANK=x", "RANK must be a whole number, not 'x'"),
        (PLAIN + "RANK=8", "RANK is 8, but must be from 0 to 7, as WORLD_SIZE is 8"),
        (PLAIN + "WORLD_SIZE=0", "WORLD_SIZE is 0"),
        (PLAIN + "LOCAL_WORLD_SIZE=9", "LOCAL_WORLD_SIZE is 9"),
        (TORCHRUN + "LOCAL_RANK=4", "LOCAL_RANK is 4"),
        (PLAIN + "MASTER_PORT=70000", "MASTER_PORT is 70000"),
        (PLAIN + "MASTER_PORT=", "set MASTER_PORT, or"),
        ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
        (PMIX, "has set PMIX_RANK, but not the job's size: set WORLD_SIZE"),
        (PALS, "has set PALS_RANKID, but not the job's size"),
        (PALS + "WORLD_SIZE=2", "PALS_RANKID is 3, but must be from 0 to 1, as WORLD_SIZE is 2"),
        (PMIX + "PMIX_RANK=x", "PMIX_RANK must be a whole number"),
        (FLUX + "FLUX_TASK_RANK=4", "FLUX_TASK_RANK is 4"),
        (PLAIN + "ANYCOMM_ADDR=head", "ANYCOMM_ADDR must be host:port"),
    ],
)
def test_bad_variables_are_named(text, message):
    with pytest.raises(CommError, match=message):
        detect(variables(text))


@pytest.mark.parametrize(
    ("text", "other_rank", "other_job"),
    [
        (OPEN_MPI, "OMPI_COMM_WORLD_RANK=0", "PMIX_NAMESPACE=b"),
        (TORCHRUN, "RANK=0", "MASTER_PORT=1"),
        (TORCHRUN, "RANK=0", "TORCHELASTIC_RESTART_COUNT=1"),
        (PADDLE, "PADDLE_TRAINER_ID=0", "PADDLE_TRAINER_ENDPOINTS=head:7002"),
        (SRUN, "SLURM_PROCID=0 SLURM_NODEID=0", "SLURM_STEP_ID=1"),
        (PLAIN, "RANK=0", "MASTER_ADDR=other"),
        (RUN, "RANK=0", "ANYCOMM_JOB=b"),
        (FLUX, "FLUX_TASK_RANK=0 PMI_RANK=0", "FLUX_JOB_ID=f2"),
        (FLUX, "FLUX_TASK_RANK=0 PMI_RANK=0", "FLUX_JOB_ID_PATH=/f9/f1"),
        (PALS + PMI, "PALS_RANKID=0 PMI_RANK=0", "PALS_APID=b"),
        (JSRUN, "JSM_NAMESPACE_RANK=0", "PMIX_NAMESPACE=2"),
        (JSRUN, "JSM_NAMESPACE_RANK=0", "LSB_JOBID=8"),
        (PMIX + "WORLD_SIZE=4 ", "PMIX_RANK=0", "PMIX_NAMESPACE=b"),
        (PMI + "PMI_JOBID=1 ", "PMI_RANK=0", "PMI_JOBID=2"),
        (PMI + "FLUX_JOB_ID=f1 ", "PMI_RANK=0", "FLUX_JOB_ID=f2"),
        (PMI + MASTER, "PMI_RANK=0", "MASTER_PORT=1"),
    ],
)
def test_a_job_is_known_by_one_name_of_its_own(text, other_rank, other_job):
    job = detect(variables(text)).job
    assert detect(variables(text + other_rank)).job == job
    assert detect(variables(text + other_job)).job != job


@pytest.mark.parametrize(
    "text",
    [
        PMI,
        MPICH + "MPI_LOCALNRANKS=4",
        OPEN_MPI + "PMIX_NAMESPACE=",
        JSRUN + "PMIX_NAMESPACE=",
        "SLURM_PROCID=0 SLURM_NTASKS=2",
    ],
)
def test_a_job_with_no_id_and_no_address_has_no_name(text):
    assert detect(variables(text)).job == ""


@pytest.mark.parametrize(
    "name",
    [
        *("PMI_FD", "PMI_PORT", "PMI_ID", "PMI_JOBID", "PMI_CONTROL_PORT", "PMI_LOCAL_SIZE"),
        *("PMIX_NAMESPACE", "PMIX_SERVER_URI41", "PMIX_ID", "PALS_APID", "FLUX_TASK_RANK"),
        *("JSM_NAMESPACE_RANK", "MV2_COMM_WORLD_RANK", "MPI_LOCALRANKID", "ALPS_APP_PE"),
    ],
)
def test_any_sign_of_a_launcher_rules_out_a_silent_world_of_one(name):
    with pytest.raises(CommError, match=f"has set {name}, .* set RANK, WORLD_SIZE"):
        detect({name: "1"})
    assert is_launcher_variable(name)


def test_the_filter_keeps_settings():
    settings = ("PMIX_MCA_gds", "PMIX_PREFIX", "PALS_PMI", "OMPI_MCA_btl", "FLUX_URI")
    assert not [name for name in settings if is_launcher_variable(name)]


@pytest.mark.parametrize("case", CASES)
def test_nothing_of_an_outer_launcher_survives_the_filter(case):
    kept = {k: v for k, v in variables(CASES[case][0]).items() if not is_launcher_variable(k)}
    assert detect(kept)[:6] == ALONE
