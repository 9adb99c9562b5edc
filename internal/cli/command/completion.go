package command

import (
	"os"

	"github.com/spf13/cobra"
)

// addCompletion gives a command --completion. Cobra's own is a subcommand, which `producer` and `consumer` could not
// tell from a stream of that name.
func addCompletion(root *cobra.Command) {
	root.CompletionOptions.DisableDefaultCmd = true
	var shell string
	(&Flags{FlagSet: root.Flags(), cmd: root}).Choice(&shell, "completion", []string{"bash", "zsh", "fish"}, "print the completion script for `SHELL`: bash, zsh or fish")
	checkArgs, run := root.Args, root.RunE
	if checkArgs != nil {
		root.Args = func(cmd *cobra.Command, args []string) error {
			if shell != "" {
				return nil
			}
			return checkArgs(cmd, args)
		}
	}
	root.RunE = func(cmd *cobra.Command, args []string) error {
		switch {
		case shell == "bash":
			return root.GenBashCompletionV2(os.Stdout, true)
		case shell == "zsh":
			return root.GenZshCompletion(os.Stdout)
		case shell == "fish":
			return root.GenFishCompletion(os.Stdout, true)
		case run == nil:
			return cmd.Help()
		}
		return run(cmd, args)
	}
}
