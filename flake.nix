{
  description = "Bakes Kubernetes node images and tests them in local clusters";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs =
    { self, nixpkgs }:
    let
      inherit (nixpkgs) lib;
      system = "x86_64-linux";
      pkgs = nixpkgs.legacyPackages.${system};
      workspace = (builtins.fromTOML (builtins.readFile ./Cargo.toml)).workspace.package;

      # newuidmap and newgidmap are left to the host, since they must be setuid.
      # This apt comes with no verifier, and looks for gnupg's gpgv on the PATH.
      hostTools = [
        pkgs.apt
        pkgs.coreutils
        pkgs.git
        pkgs.gnupg
        pkgs.iproute2
        pkgs.openssh
        pkgs.qemu_kvm
        pkgs.runc
        pkgs.util-linux
      ];

      nodekiln = pkgs.rustPlatform.buildRustPackage {
        pname = "nodekiln";
        inherit (workspace) version;
        src = self;
        cargoLock.lockFile = ./Cargo.lock;
        buildAndTestSubdir = "xtask";
        nativeBuildInputs = [
          pkgs.installShellFiles
          pkgs.makeWrapper
        ];
        # The tests make user namespaces and use apt, which Nix's sandbox does not allow for.
        doCheck = false;
        postInstall = ''
          for shell in bash fish zsh; do
            installShellCompletion --cmd nodekiln --$shell <($out/bin/nodekiln completions $shell)
          done
          wrapProgram $out/bin/nodekiln --prefix PATH : ${lib.makeBinPath hostTools}
        '';
        meta = {
          license = lib.licenses.asl20;
          mainProgram = "nodekiln";
        };
      };

      check =
        name: tools: script:
        pkgs.runCommand "nodekiln-${name}" { nativeBuildInputs = tools; } ''
          export HOME=$PWD
          ${script}
          touch $out
        '';
    in
    {
      packages.${system}.default = nodekiln;

      apps.${system}.default = {
        type = "app";
        program = "${nodekiln}/bin/nodekiln";
      };

      devShells.${system}.default = pkgs.mkShell {
        packages = hostTools ++ [
          pkgs.cargo
          pkgs.clippy
          pkgs.kubectl
          pkgs.kubernetes-helm
          pkgs.rustc
          pkgs.rustfmt
          pkgs.shellcheck
        ];
      };

      checks.${system} = {
        format = check "format" [ pkgs.cargo pkgs.rustfmt ] "(cd ${self} && cargo fmt --all --check)";
        empty-folder = check "empty-folder" [ nodekiln ] ''
          nodekiln init
          nodekiln validate cluster.toml
          nodekiln e2e --list
        '';
      };
    };
}
