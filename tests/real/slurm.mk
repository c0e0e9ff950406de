# Debian's packages are unpacked, and not installed, so no service of theirs starts.
SLURM_PACKAGES := libhwloc15 liblua5.1-0 libmunge2 munge slurm-wlm-basic-plugins slurm-client \
	slurmctld slurmd
REAL_SYSTEMS += .tools/slurm/.done

.tools/slurm/.done:
	rm -rf $(@D) && mkdir -p $(@D)/lists/partial
	apt-get -qq -o Dir::State::Lists=$(CURDIR)/$(@D)/lists update
	cd $(@D) && apt-get -qq -o Dir::State::Lists=$(CURDIR)/$(@D)/lists download $(SLURM_PACKAGES)
	cd $(@D) && for package in *.deb; do dpkg -x $$package .; done && rm -r *.deb lists
	@# The daemons take their role from their name, and ignore GPUs under any other.
	cd $(@D)/usr/sbin && for name in slurmctld slurmd slurmstepd; do ln -sf $$name-wlm $$name; done
	@touch $@
