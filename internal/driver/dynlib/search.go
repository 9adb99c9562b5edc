package dynlib

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

// A Search says how to find a library, and what to tell the user if it is not found.
type Search struct {
	Name    string   // for messages: "cuFFT"
	Files   []string // the acceptable file names, best first
	Install string   // what to install, in words that follow "install"
	// Variable names an environment variable. If that is set, only the file that it names is tried.
	Variable string
	// SystemOnly limits the search to the system's library path. Set it for a library that must
	// match a kernel driver, which a copy in a toolkit or a conda environment may not.
	SystemOnly bool
	// Check, if set, can reject a file, such as one of the wrong version. It may call the library's functions.
	Check func(file string) error
}

// getenv ignores the environment in a program that has more privileges than its user, as the system's loader does.
// Otherwise any user could run their own library with the capabilities that setcap gave the program.
func getenv(name string) string {
	if privileged() {
		return ""
	}
	return os.Getenv(name)
}

// CUDAHomes lists the folders in which a CUDA toolkit is most likely to be, best first.
func CUDAHomes() []string {
	homes := []string{getenv("CUDA_HOME"), getenv("CUDA_PATH"), "/usr/local/cuda"}
	return slices.DeleteFunc(homes, func(home string) bool { return home == "" })
}

// prefixes lists, as glob patterns, the installations that are searched after the system's library path.
func prefixes() []string {
	list := append(CUDAHomes(), "/usr/local/cuda-*", "/opt/cuda", getenv("CONDA_PREFIX"), getenv("VIRTUAL_ENV"))
	if python, err := exec.LookPath("python3"); err == nil && !privileged() {
		list = append(list, filepath.Dir(filepath.Dir(python)))
	}
	if home := getenv("HOME"); home != "" {
		list = append(list, filepath.Join(home, ".local")) // pip install --user
	}
	return slices.DeleteFunc(append(list, "/usr/local"), func(prefix string) bool { return prefix == "" })
}

// candidates lists the files to try, in order. Bare names come first: dlopen looks for those on the
// system's library path, which includes LD_LIBRARY_PATH.
func (s Search) candidates() []string {
	if file := getenv(s.Variable); file != "" {
		return []string{file}
	}
	list := slices.Clone(s.Files)
	if s.SystemOnly {
		return list
	}
	for _, prefix := range prefixes() {
		for _, dir := range []string{"lib64", "lib", "lib/python3*/*-packages/nvidia/*/lib"} {
			for _, name := range s.Files {
				found, _ := filepath.Glob(filepath.Join(prefix, dir, name)) // a malformed pattern matches nothing
				list = append(list, found...)
			}
		}
	}
	return list
}

// explain returns the error for a search in which every candidate failed.
func (s Search) explain(failures []error) error {
	if file := getenv(s.Variable); file != "" {
		return fmt.Errorf("%s is %s, which cannot be loaded as %s: %w", s.Variable, file, s.Name, failures[0])
	}
	places := "the library path"
	if !s.SystemOnly {
		places += ", a CUDA toolkit, or the active conda or Python environment"
	}
	// Give a reason only for a file that exists. If it needs a library that is absent, the reason names that library.
	var reasons []string
	for _, err := range failures {
		file, _, absent := strings.Cut(err.Error(), ": cannot open shared object file: No such file")
		if (!absent || !slices.Contains(s.Files, file)) && !slices.Contains(reasons, err.Error()) {
			reasons = append(reasons, err.Error())
		}
	}
	state := "missing"
	if len(reasons) > 0 {
		state = "missing or unusable"
		places += " (" + strings.Join(reasons, "; ") + ")"
	}
	return fmt.Errorf("%s is %s: %s cannot be loaded from %s: install %s", s.Name, state, strings.Join(s.Files, " or "), places, s.Install)
}
