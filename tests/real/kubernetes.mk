REAL_SYSTEMS += .tools/kubernetes/.done

.tools/kubernetes/.done:
	rm -rf $(@D)
	micromamba create -q -y -p $(CURDIR)/$(@D) -c conda-forge \
		kubernetes-server=1.34 kubernetes-client=1.34 etcd
	@touch $@
