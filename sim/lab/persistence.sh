# shellcheck shell=sh disable=SC2154 # vfio.sh sets the variables.
# Shell functions with which the setup suite has udev and PAM judge `mthca bind --persistent`. This
# is sourced in the guest, after doctor.sh.

rules=/etc/udev/rules.d
limits=/etc/security/limits.d
pci=/sys/bus/pci/devices
# The guest's tree is read-only.
mount -t tmpfs rules $rules
mount -t tmpfs limits $limits
# This rule of rdma-core's runs rdma_rename on each card that ib_mthca has. That reads all of the card's
# configuration space, with the two registers that the simulator allows nobody to read.
ln -s /dev/null $rules/60-rdma-persistent-naming.rules

# Usage: login USER     Prints the prefix that runs a command in a PAM session, from a limit of 8 MiB.
login() {
	echo "prlimit --memlock=$((8 << 20)) runuser -u $1 --"
}

# Usage: limits_are NOBODYS DAEMONS     The user bin has no card, and keeps its limit.
limits_are() {
	for pair in "nobody $1" "daemon $2" "bin 8192"; do
		[ "$($(login "${pair% *}") sh -c 'ulimit -l')" = "${pair#* }" ]
	done
}

group_of() {
	basename "$(readlink "$pci/$1/iommu_group")"
}

# Usage: driver_is DEVICE DRIVER
driver_is() {
	[ "$(basename "$(readlink "$pci/$1/driver")")" = "$2" ]
}

# Usage: belongs_to DEVICE USER
belongs_to() {
	driver_is "$1" vfio-pci
	[ "$(stat -c %U:%a "/dev/vfio/$(group_of "$1")")" = "$2:600" ]
}

stop_udevd() {
	[ ! -S /run/udev/control ] || udevadm control --exit
	rm -rf /run/udev
}

# Usage: power_cycle CARD...
# Loses all that the kernel knows of the cards, and finds them again in the order given.
power_cycle() {
	stop_udevd
	for module in ib_mthca vfio_pci vfio_pci_core vfio_iommu_type1 vfio; do
		[ ! -d /sys/module/$module ] || rmmod $module
	done
	for card; do echo 1 >"$pci/$card/remove"; done
	for card; do echo 1 >"/sys/class/pci_bus/${card%:*}/rescan"; done
	for card; do [ "$(cat "$pci/$card/driver_override")" = "(null)" ]; done
}

# Starts udevd and replays the cards' events, as a boot does.
coldplug() {
	/usr/lib/systemd/systemd-udevd --daemon >>logs/udevd 2>&1
	udevadm trigger --action=add $pci/"$first" $pci/"$second"
	udevadm settle
}

bind_both_persistently() {
	[ -z "$(find $rules $limits -type f)" ]
	limits_are 8192 8192
	says 0 "mthca bind $first --user nobody --persistent" "has vfio-pci, and a persistent binding"
	says 0 "mthca bind $second --user daemon --persistent" "has vfio-pci, and a persistent binding"
	says 0 "mthca bind $first --user nobody --persistent" "nothing to do"
	udevadm verify $rules/70-*
}

groups_change_at_a_reboot() {
	before=$(group_of "$first")
	power_cycle "$second" "$first"
	[ "$(group_of "$second")" = "$before" ]
	coldplug
	belongs_to "$first" nobody
	belongs_to "$second" daemon
}

# The first card's rule is moved to the address of the SMBus controller, which is then given to
# vfio-pci by other means.
another_device_is_left_alone() {
	other=0000:00:1f.3
	sed "s/$first/$other/g" "$rules/70-mthca-$first.rules" >"$rules/70-mthca-$other.rules"
	udevadm control --reload
	echo vfio-pci >$pci/$other/driver_override
	echo $other >/sys/bus/pci/drivers_probe
	udevadm settle
	belongs_to $other root
	echo >$pci/$other/driver_override
	udevadm trigger --action=add --settle $pci/$other
	[ "$(cat $pci/$other/driver_override)" = "(null)" ]
	says 0 "mthca unbind $other" "remove $rules/70-mthca-$other.rules" "has no InfiniHost card"
	belongs_to $other root
	echo $other >$pci/$other/driver/unbind
}

unbind_the_second() {
	says 0 "mthca unbind $second" "has ib_mthca."
	udevadm settle
	limits_are unlimited 8192
}

ib_mthca_comes_first() {
	power_cycle "$first" "$second"
	modprobe ib_mthca
	driver_is "$first" ib_mthca
	coldplug
	belongs_to "$first" nobody
	driver_is "$second" ib_mthca
	says 0 "$(login nobody) mthca doctor --device $first --timeout 0" "with a persistent binding" \
		"passed locked memory unlimited" "passed firmware"
}

the_card_has_gone() {
	echo 1 >"$pci/$first/remove"
	says 0 "mthca list" "$first has a persistent binding but no card"
	says 0 "mthca unbind $first" "has no InfiniHost card."
	[ -z "$(find $rules $limits -type f)" ]
	limits_are 8192 8192
	echo 1 >"/sys/class/pci_bus/${first%:*}/rescan"
	udevadm settle
	driver_is "$first" ib_mthca
}
