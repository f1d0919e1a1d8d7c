# shellcheck shell=sh
# Runs the program in the first replica of an MPI job, with the settings that make `mpirun` use all replicas.
# `LaunchScript` describes the arguments. The helper script is agent.sh.
yard_box=$0 yard_agent=$1/.yard-mpi-agent
export YARD_HOSTFILE="$1/.yard-hostfile"
printf '%s\n' "$YARD_MPI_HOSTS" >"$YARD_HOSTFILE" && printf '%s\n' "$2" >"$yard_agent" || exit
shift 2

# default NAME VALUE: sets a variable, unless the task has set it.
default() { eval "[ -n \"\${$1+set}\" ]" || export "$1=$2"; }

# Each setting has one name in Open MPI 4, and another in Open MPI 5.
default OMPI_MCA_orte_default_hostfile "$YARD_HOSTFILE"
default PRTE_MCA_prte_default_hostfile "$YARD_HOSTFILE"
default OMPI_MCA_plm_rsh_agent "$yard_box sh $yard_agent $yard_box"
default PRTE_MCA_plm_ssh_agent "$yard_box sh $yard_agent $yard_box"
# Only this replica has the agent, so the daemons must not start each other.
default OMPI_MCA_plm_rsh_no_tree_spawn 1
default PRTE_MCA_plm_ssh_no_tree_spawn 1
# A pod sees all the cores of its node, so two pods that bound their processes would choose the same cores.
default OMPI_MCA_hwloc_base_binding_policy none
default PRTE_MCA_hwloc_default_binding_policy none
# When Open MPI 5 starts processes from several threads, it can miss the exit of a short process, and mpirun hangs.
default PRTE_MCA_odls_base_max_threads 0
# For a user whom the image does not know, mpirun finds the kind of shell only in this variable.
default SHELL /bin/sh
# Many images run as root.
default OMPI_ALLOW_RUN_AS_ROOT 1
default OMPI_ALLOW_RUN_AS_ROOT_CONFIRM 1
exec "$@"
