package cli

import (
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/stagekit/adcwords"
)

// addCompletion gives a command --completion, and the values of its flags. It is a flag because a
// subcommand would take a name from the streams.
func addCompletion(root *cobra.Command) {
	root.CompletionOptions.DisableDefaultCmd = true
	shell := root.Flags().String("completion", "", "print the completion script for `SHELL`: bash, zsh or fish")
	scripts := map[string]func() error{
		"bash": func() error { return root.GenBashCompletionV2(root.OutOrStdout(), true) },
		"zsh":  func() error { return root.GenZshCompletion(root.OutOrStdout()) },
		"fish": func() error { return root.GenFishCompletion(root.OutOrStdout(), true) },
	}
	checkArgs, run := root.Args, root.RunE
	if checkArgs != nil {
		root.Args = func(cmd *cobra.Command, args []string) error {
			if *shell != "" {
				return nil
			}
			return checkArgs(cmd, args)
		}
	}
	root.RunE = func(cmd *cobra.Command, args []string) error {
		switch script := scripts[strings.ToLower(*shell)]; {
		case script != nil:
			return script()
		case *shell != "":
			return usageError("--completion %s: choose bash, zsh or fish", *shell)
		case run == nil:
			return cmd.Help()
		}
		return run(cmd, args)
	}

	values := map[string][]string{
		"completion": slices.Sorted(maps.Keys(scripts)),
		"memory":     {"auto", "host", "gpu"},
		"link":       {"auto", "local", "rdma", "tcp"},
		"require":    {"zero-copy", "encrypted"},
		"policy":     {"lossless", "drop", "latest"},
		"protocol":   {"dca1000", "vita49", "rtp"},
		"incomplete": {"drop", "keep"},
	}
	values["radar-encoding"] = adcwords.Encodings
	for _, p := range processors {
		values["process"] = append(values["process"], p.name)
	}
	for _, cmd := range append(root.Commands(), root) {
		for flag, choices := range values {
			// It fails for a flag that this command does not have.
			_ = cmd.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp))
		}
	}
}
