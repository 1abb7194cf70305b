// The stand-in's functions must have the apiserver's own names, and those begin with its module's.
module k8s.io/apiserver

go 1.24
